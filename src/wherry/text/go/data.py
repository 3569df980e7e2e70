"""Messages and tools in the shapes that Ollama gives to templates."""

from wherry.protocol.messages import Json, Message, ToolCall
from wherry.text.go.functions import typescript_type
from wherry.text.go.values import JsonList, JsonMap, Record, TypeNames

# Ollama prints these keywords in this order. It drops all others, which here come after them.
_PARAMETERS_ORDER = ("type", "$defs", "items", "required", "properties")
_PROPERTY_ORDER = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def message_record(message: Message) -> Record:
    fields = {
        "Role": message.role,
        "Content": message.content,
        "Thinking": message.thinking,
        "Images": [],
        "ToolName": message.tool_name,
        "ToolCallID": message.tool_call_id,
        "ToolCalls": [_call_record(call, n) for n, call in enumerate(message.tool_calls)],
    }
    return _record(fields, "Role", "Content")


def _call_record(call: ToolCall, index: int) -> Record:
    fields = {"Index": index, "Name": call.name, "Arguments": JsonMap(call.arguments)}
    return _record({"ID": call.id, "Function": _record(fields, *fields)})


def tool_records(tools: tuple[Json, ...]) -> JsonList:
    return JsonList(_tool_record(tool) for tool in tools)


def _tool_record(tool: Json) -> Record:
    function = tool["function"]
    fields = {
        "Name": function["name"],
        "Description": function.get("description") or "",
        "Parameters": _schema(function.get("parameters") or {}, _PARAMETERS_ORDER),
    }
    return _record({"Type": tool.get("type") or "function", "Function": _record(fields)})


def _record(fields: dict[str, object] | Json, *always: str) -> Record:
    """A record whose JSON has its keys in lower case, and no empty fields but those named."""
    keys = {"ToolName": "tool_name", "ToolCallID": "tool_call_id", "ToolCalls": "tool_calls"}
    kept = {keys.get(k, k.lower()): v for k, v in fields.items() if v or k in always}
    return Record(fields, kept)


def _schema(schema: object, order: tuple[str, ...] = _PROPERTY_ORDER) -> object:
    if not isinstance(schema, dict):
        return schema
    names, properties, alternatives = (schema.get(key) for key in ("type", "properties", "anyOf"))
    nested: Json = {}
    if isinstance(properties, dict):
        nested["properties"] = JsonMap({key: _schema(value) for key, value in properties.items()})
    if isinstance(alternatives, list):
        nested["anyOf"] = [_schema(alternative) for alternative in alternatives]
    keys = [*order, *sorted(schema.keys() - set(order))]
    document = {key: nested.get(key, schema[key]) for key in keys if key in schema}
    types = TypeNames(map(str, names if isinstance(names, list) else [names] if names else []))
    fields = {
        "Type": "".join(types) if order is _PARAMETERS_ORDER else types,
        "Description": schema.get("description") or "",
        "Enum": schema.get("enum") or [],
        "Items": schema.get("items"),
        "Defs": schema.get("$defs"),
        "Required": schema.get("required") or [],
        "Properties": nested.get("properties", JsonMap()),
        "AnyOf": nested.get("anyOf", []),
    }
    if order is _PROPERTY_ORDER:
        fields["ToTypeScriptType"] = typescript_type(Record(fields))
    return Record(fields, {k: v for k, v in document.items() if k not in order or v or v == {}})

"""Qwen's formats. The instructions are the ones that the models were trained with, to the byte."""

from collections.abc import Callable, Iterable

from wherry.messages import Json, Message, ToolCall
from wherry.text.builtin.turns import runs, split_system, to_json
from wherry.text.template import Conversation

_ANSWER = "<|im_start|>assistant\n"
_JSON_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n{tools}\n\n"
    "For each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n"
    '<tool_call>\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)
_XML_TOOLS = (
    "# Tools\n\nYou have access to the following {thing}s:\n\n{tools}\n\n"
    "If you choose to call a {thing} ONLY reply in the following format with NO suffix:\n\n"
    "{example}\n\n<IMPORTANT>\nReminder:\n"
    "- Function calls MUST follow the specified format: {rule}\n"
    "- Required parameters MUST be specified\n"
    "- You may provide optional reasoning for your function call in natural language BEFORE the "
    "function call, but NOT after\n"
    "- If there is no function call available, answer the question like normal with your current "
    "knowledge and do not tell the user about function calls\n</IMPORTANT>"
)
_CODER = "You are Qwen, a helpful AI assistant that can interact with a computer to solve tasks."


def qwen3(conversation: Conversation, *, thinks: bool, opens: bool = False) -> str:
    """With `opens`, the prompt begins the thinking and does not leave that to the model."""
    system, messages = split_system(conversation)
    if conversation.tools:
        tools = _JSON_TOOLS.format(tools=_listing(map(to_json, conversation.tools)))
        system = tools if system is None else f"{system}\n\n{tools}"

    def answer(message: Message, is_current: bool) -> str:
        content, thought = message.content, ""
        if thinks and is_current and (message.thinking or message is messages[-1]):
            content, thought = content.lstrip("\n"), _thought(message.thinking.strip("\n"))
        return thought + "\n".join(filter(None, [content, *map(_json_call, message.tool_calls)]))

    prompt = _chat(system, messages, answer) + _ANSWER
    return prompt + (_thinking_start(conversation, opens) if thinks else "")


def qwen35(conversation: Conversation, *, keeps_thinking: bool = False) -> str:
    system, messages = split_system(conversation)
    system = system and system.strip()
    if conversation.tools:
        tools = _XML_TOOLS.format(
            thing="function",
            tools=_listing(map(to_json, conversation.tools)),
            example=_example(
                "This is the value for the second parameter\nthat can span\nmultiple lines"
            ),
            rule="an inner <function=...></function> block must be nested within "
            "<tool_call></tool_call> XML tags",
        )
        system = f"{tools}\n\n{system}" if system else tools

    def answer(message: Message, is_current: bool) -> str:
        thought = _thought(message.thinking.strip()) if is_current or keeps_thinking else ""
        calls = "\n".join(map(_xml_call, message.tool_calls))
        return thought + "\n\n".join(filter(None, [message.content.strip(), calls]))

    prompt = _chat(system, messages, answer, str.strip) + _ANSWER
    return prompt + _thinking_start(conversation, opens=True)


def qwen3_coder(conversation: Conversation) -> str:
    system, messages = split_system(conversation)
    if conversation.tools:
        tools = _XML_TOOLS.format(
            thing="tool",
            tools=_listing(_declaration(tool["function"]) for tool in conversation.tools),
            example=_example("value_2"),
            rule="the tool calling block MUST begin with an opening <tool_call> tag and end with "
            "a closing </tool_call> tag.",
        )
        system = f"{_CODER if system is None else system}\n\n{tools}"

    def answer(message: Message, is_current: bool) -> str:
        if not message.tool_calls:
            return message.content
        calls = "\n".join(map(_xml_call, message.tool_calls))
        return "\n\n".join(filter(None, [message.content.strip(), calls]))

    return _chat(system, messages, answer, after_results="\n") + _ANSWER


def _chat(
    system: str | None,
    messages: tuple[Message, ...],
    answer: Callable[[Message, bool], str],
    tidy: Callable[[str], str] = str,
    after_results: str = "",
) -> str:
    turns = [] if system is None else [("system", system)]
    for run, is_current in runs(messages):
        if (role := run[0].role) == "tool":
            results = (f"<tool_response>\n{tidy(m.content)}\n</tool_response>" for m in run)
            turns.append(("user", "\n".join(results) + after_results))
        elif role == "assistant":
            turns.append((role, answer(run[0], is_current)))
        else:
            turns.append((role, tidy(run[0].content)))
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def _thought(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n"


def _thinking_start(conversation: Conversation, opens: bool) -> str:
    return _thought("") if conversation.think is False else "<think>\n" if opens else ""


def _listing(tools: Iterable[str]) -> str:
    return "\n".join(["<tools>", *tools, "</tools>"])


def _json_call(call: ToolCall) -> str:
    return f"<tool_call>\n{to_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def _xml_call(call: ToolCall) -> str:
    blocks = (f"<parameter={k}>\n{_bare(v)}\n</parameter>\n" for k, v in call.arguments.items())
    return f"<tool_call>\n<function={call.name}>\n{''.join(blocks)}</function>\n</tool_call>"


def _example(second: str) -> str:
    values = {"example_parameter_1": "value_1", "example_parameter_2": second}
    return _xml_call(ToolCall("", "example_function_name", values))


def _bare(value: object) -> str:
    return to_json(value) if isinstance(value, dict | list) else str(value)


def _declaration(function: Json) -> str:
    schema = function.get("parameters") or {}
    declared = schema.get("properties")
    lines = ["<function>", *_elements(function, "name", "description"), "<parameters>"]
    for name, fields in declared.items() if isinstance(declared, dict) else ():
        fields = (fields if isinstance(fields, dict) else {}) | {"name": name}
        known = ("name", "type", "description")
        lines += ["<parameter>", *_elements(fields, *known), *_rest(fields, *known), "</parameter>"]
    lines += [*_rest(schema, "type", "properties"), "</parameters>"]
    return "\n".join(
        [*lines, *_rest(function, "type", "name", "description", "parameters"), "</function>"]
    )


def _elements(fields: Json, *keys: str) -> list[str]:
    return [f"<{key}>{str(fields[key]).strip()}</{key}>" for key in keys if key in fields]


def _rest(fields: Json, *known: str) -> list[str]:
    return [f"<{key}>{_bare(value)}</{key}>" for key, value in fields.items() if key not in known]

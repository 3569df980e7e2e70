"""Reads the input items of /v1/responses into messages, and the tools that they bring."""

from msgspec import Struct

from wherry.api.compat import Format, json_text, message_of, text_of, tool_result
from wherry.api.openai.compaction import expanded, is_ours
from wherry.api.openai.toolbox import Toolbox, function_name
from wherry.api.openai.wire import Reasoning
from wherry.errors import RequestError
from wherry.protocol.conversation import Media, past_call, read, role_named
from wherry.protocol.messages import Json, Message, join_messages

# An item's bookkeeping, and what only OpenAI's servers could read.
_NOT_SHOWN = ("type", "id", "call_id", "status", "caller", "encrypted_content", "result")


class Text(Struct):
    format: Format | None = None


class _Item(Struct):
    type: str | None = None
    id: str | None = None
    role: str = "user"
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Json | str | None = None
    input: str | None = None
    action: Json | None = None
    operation: Json | None = None
    output: Json | str | list[Json] | None = None
    author: str | None = None


class _ToolChanges(Struct):
    add: list[Json] | None = None
    remove: list[Json] | None = None
    replace: list[Json] | None = None


class _Update(Struct):
    reasoning: Reasoning | None = None
    text: Text | None = None
    tools: _ToolChanges | None = None


class History:
    """The input items as messages. `effort` and `text` are set if an item changes them."""

    def __init__(self, items: list[Json], toolbox: Toolbox) -> None:
        self.warnings: list[str] = []
        self.effort: str | None = None
        self.text: Text | None = None
        self._toolbox = toolbox
        self._newest = next(filter(is_ours, reversed(items)), None)
        turns: list[list[Message]] = []
        for message in (message for item in items for message in self._messages(item)):
            # One turn's reasoning, text and calls come as separate items.
            if turns and turns[-1][0].role == message.role == "assistant" and not message.thinking:
                turns[-1].append(message)
            else:
                turns.append([message])
        self.messages = [join_messages(t, (m.content for m in t if m.content)) for t in turns]

    def _messages(self, raw: Json) -> list[Message]:
        item = read(raw, _Item, "input item")
        kind = item.type or ("item_reference" if raw.keys() <= {"id", "type"} else "message")
        call_id = item.call_id or item.id or ""
        name = function_name(item.name or "", item.namespace)
        match kind:
            case "message":
                return [message_of(role_named(item.role), item.content)]
            case "agent_message":
                media = Media(is_result=True)
                text = f"From {item.author}:\n{text_of(item.content, media)}"
                return [media.within(Message("user", text))]
            case "reasoning":
                thinking = text_of(item.content or item.summary)
                return [Message("assistant", thinking=thinking)] if thinking else []
            case "item_reference":
                raise RequestError("wherry stores no items; send each one whole, with store false")
            case "compaction" | "compaction_summary" | "context_compaction":
                if not is_ours(raw):
                    self._warn(
                        "a compaction item of another server cannot be read, and was left out"
                    )
                return expanded(raw) if raw is self._newest else []
            case "tool_search_output" | "additional_tools":
                tools = read(raw.get("tools"), list[Json], "list of tools")
                found = ", ".join(self._toolbox.add(tools, is_found=True)) or "none"
                result = tool_result(
                    f"Tools that you can now call: {found}", call_id, "tool_search"
                )
                return [result] if kind == "tool_search_output" else []
            case "configuration_update":
                self._update(read(raw, _Update, kind))
                return []
        shown = {key: value for key, value in raw.items() if key not in _NOT_SHOWN}
        if kind == "function_call" or (kind.endswith("_call") and item.call_id):
            as_input = None if item.input is None else {"input": item.input}
            arguments = as_input or item.action or item.operation or item.arguments
            call = past_call(call_id, name or kind.removesuffix("_call"), arguments)
            return [Message("assistant", tool_calls=(call,))]
        if kind.endswith("_call_output"):
            output = _shell_text(item.output) if kind == "shell_call_output" else item.output
            prefix = "Error: " if raw.get("status") == "failed" else ""
            return [tool_result(output, call_id, name, prefix)]
        self._warn(f"an item of the type {kind[:40]!r} was given to the model as its JSON")
        role = "assistant" if kind.endswith("_call") else "user"
        return [Message(role, f"{kind}: {json_text(shown)}")]

    def _update(self, update: _Update) -> None:
        self.effort = (update.reasoning and update.reasoning.effort) or self.effort
        self.text = update.text or self.text
        if changes := update.tools:
            self._toolbox.remove(changes.remove or [] if changes.replace is None else None)
            self._toolbox.add(changes.replace or changes.add or [])

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _shell_text(output: object) -> str:
    return "\n".join(map(json_text, output)) if isinstance(output, list) else str(output or "")

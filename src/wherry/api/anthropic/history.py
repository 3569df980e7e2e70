"""Reads Anthropic's messages and their blocks."""

from msgspec import Struct

from wherry.api.anthropic.tools import Tools
from wherry.api.compat import Format, part_text, text_of, tool_result
from wherry.protocol.conversation import Media, past_call, read, role_named
from wherry.protocol.messages import Json, Message, ToolCall
from wherry.protocol.pictures import paragraphs

# They tell of what Anthropic's servers did, and hold nothing for a model.
_BOOKKEEPING = ("fallback", "mcp_tool_listing")


class OutputConfig(Struct):
    format: Format | None = None
    effort: str | None = None


class Entry(Struct):
    role: str
    content: str | list[Json] = ""
    # These two are for system messages.
    clear_at: str | None = None
    output_config: OutputConfig | None = None


class _Block(Struct):
    type: str
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | str | None = None
    tool_use_id: str = ""
    content: Json | str | list[Json] | None = None
    is_error: bool | None = None
    tool_changes: list[Json] | None = None


class History:
    """The messages of a request. `tools` is told of the tools that they load, add and remove."""

    def __init__(self, entries: list[Entry], tools: Tools) -> None:
        self.messages: list[Message] = []
        self.effort: str | None = None
        self._tools = tools
        last_user = max((n for n, entry in enumerate(entries) if entry.role == "user"), default=0)
        for place, entry in enumerate(entries):
            self.effort = (entry.output_config and entry.output_config.effort) or self.effort
            if entry.clear_at != "next_user_message" or place > last_user:
                self._add(role_named(entry.role), entry.content)

    def _add(self, role: str, content: str | list[Json]) -> None:
        """Tool results, which come inside other messages here, become messages of their own."""
        if isinstance(content, str) or not content:
            if content or role != "system":
                self.messages.append(Message(role, text_of(content)))
            return
        texts: list[str] = []
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        media = Media()

        def end_message() -> None:
            if texts or thoughts or calls:
                message = Message(role, paragraphs(texts), "\n\n".join(thoughts), tuple(calls))
                self.messages.append(media.within(message))
            del texts[:], thoughts[:], calls[:], media.pictures[:]

        for part in content:
            block = read(part, _Block, "content block")
            if block.type.endswith("tool_result"):
                if calls:  # A tool that Anthropic ran has its result in the same turn.
                    end_message()
                self.messages.append(self._result(block))
            elif block.type.endswith("tool_use"):
                calls.append(past_call(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            elif block.type in ("tool_addition", "tool_removal"):
                self._tools.change(part)
            elif block.type == "compaction":
                self._compact(block)
            elif block.type not in _BOOKKEEPING:
                texts.append(part_text(part, media))
        end_message()

    def _result(self, block: _Block) -> Message:
        content = block.content
        if isinstance(content, list):
            content = list(map(self._loaded, content))
        return tool_result(content, block.tool_use_id, prefix="Error: " if block.is_error else "")

    def _loaded(self, part: Json) -> Json:
        """A search for tools names those that it found."""
        if part.get("type") != "tool_reference":
            return {key: value for key, value in part.items() if key != "encrypted_content"}
        self._tools.offer(name := str(part.get("tool_name")))
        return {"type": "text", "text": f"You can now call the tool {name}."}

    def _compact(self, block: _Block) -> None:
        """A compaction block's summary stands for all that came before it."""
        for change in block.tool_changes or ():
            self._tools.change(change)
        if block.content and isinstance(block.content, str):
            self.messages = [
                Message("user", f"A summary of the conversation so far:\n{block.content}")
            ]

"""Anthropic's kinds of tools, and which of them are offered at this point of a conversation."""

from msgspec import Struct

from wherry.api.compat import json_text
from wherry.protocol.conversation import read
from wherry.protocol.messages import Json


def _schema(needed: list[str], **types: Json) -> Json:
    return {"type": "object", "properties": types, "required": needed}


_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_EDITS = ("view", "create", "str_replace", "insert")
_EDITING: dict[str, Json] = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _NUMBER,
    "view_range": {"type": "array", "items": _NUMBER},
}
_HOW_TO_EDIT = (
    "view shows `path`, or its lines in `view_range`. create writes `file_text`. str_replace puts "
    "`new_str` in place of `old_str`, which must occur once. insert puts `insert_text` after "
    "`insert_line`."
)
# The tools that a client runs without describing them, by their type less its date.
_BUILT_IN = {
    "bash": (
        "Runs `command` in a shell that stays open. `restart` starts a new shell.",
        _schema([], command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": (
        f"Reads and changes files. {_HOW_TO_EDIT}",
        _schema(["command", "path"], command=_TEXT | {"enum": [*_EDITS]}, **_EDITING),
    ),
    "memory": (
        f"Keeps your notes in files under /memories. {_HOW_TO_EDIT} delete removes `path`, and "
        "rename moves `old_path` to `new_path`.",
        _schema(
            ["command"],
            command=_TEXT | {"enum": [*_EDITS, "delete", "rename"]},
            **_EDITING | dict.fromkeys(("old_path", "new_path"), _TEXT),
        ),
    ),
}


class _Tool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tools:
    def __init__(self, tools: list[Json]) -> None:
        self._functions: dict[str, Json] = {}
        self._withheld: set[str] = set()
        self._hosted: list[str] = []
        given = read(tools, list[_Tool], "list of tools")
        # Nobody here would run that search, so its tools are offered from the start.
        is_searched = any((tool.type or "").startswith("tool_search_tool") for tool in given)
        for tool in given:
            if not (tool.type or "").startswith("tool_search_tool"):
                self._add(tool, is_withheld=bool(tool.defer_loading) and not is_searched)

    @property
    def offered(self) -> list[Json]:
        return [
            {"function": f} for name, f in self._functions.items() if name not in self._withheld
        ]

    @property
    def warnings(self) -> list[str]:
        names = ", ".join(self._hosted)
        return [f"tools with no input_schema do not reach the model: {names}"] * bool(names)

    def offer(self, name: str) -> None:
        self._withheld.discard(name)

    def change(self, block: Json) -> None:
        """Applies a tool_addition or a tool_removal block."""
        reference = read(block.get("tool"), Json, "change of tools")
        tool = read(reference.get("definition") or reference, _Tool, "change of tools")
        if "definition" in reference:
            self._add(tool, is_withheld=False)
        (self._withheld.add if block.get("type") == "tool_removal" else self.offer)(tool.name or "")

    def _add(self, tool: _Tool, is_withheld: bool) -> None:
        kind = (tool.type or "").rpartition("_")[0]
        description, schema = _BUILT_IN.get(kind, (tool.description or "", tool.input_schema))
        if schema is None or not tool.name:
            self._hosted.append(tool.name or tool.type or "?")
            return
        examples = (f"For example: {json_text(example)}" for example in tool.input_examples or ())
        function = {"name": tool.name, "description": "\n".join([description, *examples])}
        self._functions[tool.name] = (
            function | {"parameters": schema} | ({"strict": True} if tool.strict else {})
        )
        if is_withheld:
            self._withheld.add(tool.name)

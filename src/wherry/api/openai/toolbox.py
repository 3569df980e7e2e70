"""OpenAI's kinds of tools. A model knows only functions, so each kind is offered as one."""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from wherry.api.compat import json_text
from wherry.errors import RequestError
from wherry.protocol.conversation import read
from wherry.protocol.messages import Json


class _LocalShell(Struct, omit_defaults=True):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None


class _Shell(Struct, omit_defaults=True):
    commands: list[str]
    timeout_ms: int | None = None


class _Patch(Struct):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


# The tools that a client runs without describing them: their arguments, and what they do.
_BUILT_IN: dict[str, tuple[type[Struct], str]] = {
    "local_shell": (_LocalShell, "Runs a program. `command` is its name and its arguments."),
    "shell": (_Shell, "Runs shell commands, one after another."),
    "apply_patch": (
        _Patch,
        "Creates, changes or deletes a file. Each line of `diff` starts with + to add it, - to "
        "remove it, or a space to keep it, and a line of @@ starts another place in the file.",
    ),
}
_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Tool(Struct):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: Json | None = None
    execution: str | None = None
    tools: list[Json] | None = None


class Origin(NamedTuple):
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str = ""

    def fields(self, arguments: Json) -> Json | None:
        """The fields of a call of any kind but function, or None if its arguments do not fit."""
        if self.kind == "custom":
            texts = [arguments["input"]] if "input" in arguments else list(arguments.values())
            is_text = len(texts) == 1 and isinstance(texts[0], str)
            return {"input": texts[0] if is_text else json_text(arguments)}
        if self.kind == "tool_search":
            return {"arguments": arguments, "execution": "client"}
        try:
            checked = msgspec.to_builtins(msgspec.convert(arguments, _BUILT_IN[self.kind][0]))
        except msgspec.ValidationError:
            return None
        if self.kind == "local_shell":
            checked |= {"type": "exec", "env": {}}
        return {"operation" if self.kind == "apply_patch" else "action": checked}


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != "functions" else name


class Toolbox:
    def __init__(self) -> None:
        self._origins: dict[str, Origin] = {}
        self._functions: dict[str, Json] = {}
        self._deferred: set[str] = set()
        self._hosted: dict[str, None] = {}

    def add(
        self, tools: list[Json], *, is_found: bool = False, within: _Tool | None = None
    ) -> list[str]:
        """Adds tools, and returns their functions' names.

        One that a search found is not deferred.
        """
        names = []
        for tool in read(tools, list[_Tool], "list of tools"):
            if tool.type == "namespace":
                names += self.add(tool.tools or [], is_found=is_found, within=tool)
            elif function := _function(tool, within):
                names.append(name := function["name"])
                own_name = tool.name or tool.type
                self._origins[name] = Origin(
                    tool.type, own_name, (within.name or "") if within else ""
                )
                self._functions[name] = function
                is_deferred = tool.defer_loading and not is_found
                (self._deferred.add if is_deferred else self._deferred.discard)(name)
            elif tool.type != "tool_search":
                self._hosted[tool.type] = None
        return names

    def remove(self, tools: list[Json] | None) -> None:
        """Removes those tools, or with None all of them."""
        gone = read(tools or [], list[_Tool], "list of tools")
        names = {function_name(t.name or t.type, t.namespace) for t in gone}
        spaces = {t.name for t in gone if t.type == "namespace"}
        for name, origin in self._origins.items():
            if tools is None or name in names or origin.namespace in spaces:
                self._functions.pop(name, None)

    @property
    def offered(self) -> list[Json]:
        """Deferred tools are held back only if the client can search for them."""
        can_search = any(origin.kind == "tool_search" for origin in self._origins.values())
        held = self._deferred if can_search else ()
        return [{"function": f} for name, f in self._functions.items() if name not in held]

    @property
    def warnings(self) -> list[str]:
        kinds = ", ".join(self._hosted)
        return [f"these tools need a host to run them, and do not reach the model: {kinds}"] * bool(
            kinds
        )

    def choice(self, given: str | Json) -> str | Json:
        """A `tool_choice`, with its tools named as functions."""
        if isinstance(given, str):
            return given
        if given.get("type") == "allowed_tools":
            allowed = read(given.get("tools"), list[Json], "tool_choice")
            ours = (tool for tool in allowed if str(tool.get("type")) not in self._hosted)
            return given | {"tools": list(map(self.choice, ours))}
        tool = read(given, _Tool, "tool_choice")
        is_named = tool.name or tool.type in self._functions
        return (
            {"name": function_name(tool.name or tool.type, tool.namespace)} if is_named else given
        )

    def origin(self, name: str) -> Origin:
        """Models also write a tool of a namespace by its own name, or with a dot between."""
        alike = [
            origin
            for origin in self._origins.values()
            if name in (origin.name, f"{origin.namespace}.{origin.name}")
        ]
        return self._origins.get(name) or (
            alike[0] if len(alike) == 1 else Origin("function", name)
        )


def _function(tool: _Tool, namespace: _Tool | None) -> Json | None:
    """A tool as a function, or None if OpenAI's own servers would run it."""
    notes, parameters = [tool.description], tool.parameters
    if tool.type in _BUILT_IN:
        arguments, description = _BUILT_IN[tool.type]
        (schema,) = msgspec.json.schema(arguments)["$defs"].values()
        notes, parameters = [description], {k: v for k, v in schema.items() if k != "title"}
    elif tool.type == "custom":
        format = tool.format or {}
        grammar = format["grammar"] if isinstance(format.get("grammar"), dict) else format
        notes, parameters = [tool.description, "Give its whole text as `input`."], _INPUT
        if definition := grammar.get("definition"):
            notes.append(f"That text must fit this {grammar.get('syntax')} grammar:\n{definition}")
    elif tool.type != "function" and (tool.type, tool.execution) != ("tool_search", "client"):
        return None
    name = tool.name or ("" if tool.type in ("function", "custom") else tool.type)
    if not name:
        raise RequestError(f"a tool of the type {tool.type} lacks its name; give it one")
    # A namespace's own description goes with its first tool.
    if namespace and namespace.tools and namespace.tools[0].get("name") == name:
        notes.insert(0, namespace.description)
    fields = {
        "name": function_name(name, namespace.name if namespace else None),
        "description": "\n\n".join(filter(None, notes)),
        "parameters": parameters,
        "strict": tool.strict,
    }
    return {key: value for key, value in fields.items() if value}

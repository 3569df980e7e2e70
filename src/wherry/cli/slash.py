"""A conversation, and the slash commands that change it."""

import re
import shlex

from wherry.cli import describe
from wherry.cli.chat_client import ChatClient, offering_a_cut
from wherry.cli.client import Json
from wherry.cli.finding import find_model
from wherry.cli.pictures import with_pictures
from wherry.cli.terminal import say, table
from wherry.errors import RequestError
from wherry.protocol.conversation import read_think
from wherry.store.modelfile import flat_parameters, set_parameter

_SWITCHES = {
    "history": "keep what you type for the arrow keys",
    "nohistory": "do not keep it",
    "wordwrap": "break lines between words",
    "nowordwrap": "leave lines to the terminal",
    "verbose": "show timings after each reply",
    "quiet": "show no timings",
    "think": "let the model think; a level may follow",
    "nothink": "do not let it think",
    "truncate": "let the oldest turns go when the context is full",
    "notruncate": "refuse a message instead",
    "shift": "let a reply go on past the context, and forget its start",
    "noshift": "end it there",
    "noformat": "reply in free text",
}
COMMANDS: Json = {
    "/set": dict.fromkeys(("parameter", "system", "format", *_SWITCHES)),
    "/show": dict.fromkeys(("info", *describe.PARTS)),
    **dict.fromkeys(("/load", "/save", "/clear", "/list", "/bye", "/exit", "/help", "/?")),
}
_HELP = {
    "": [
        ("/set", "change a setting of this conversation"),
        ("/show", "describe the model"),
        ("/load MODEL", "start again with another model"),
        ("/save NAME", "save the conversation as a model"),
        ("/clear", "forget the conversation"),
        ("/list", "list the models"),
        ("/bye", "leave"),
        ("/? set, /? show, /? shortcuts", "more help"),
        ('"""', "begin and end a message of several lines"),
    ],
    "set": [
        ("/set parameter NAME VALUE...", "such as temperature 0 or num_ctx 8192"),
        ("/set system TEXT", "the system message"),
        ("/set format json", "reply in JSON"),
        *((f"/set {name}", meaning) for name, meaning in _SWITCHES.items()),
    ],
    "show": [(f"/show {part}", "") for part in ("info", *describe.PARTS)],
    "shortcuts": [
        ("Up, Down, Ctrl+R", "go through the history, or search it"),
        ("Ctrl+J, Alt+Enter", "start a new line"),
        ("Ctrl+A, Ctrl+E", "go to the line's start or end"),
        ("Ctrl+K, Ctrl+U, Ctrl+W", "delete to its end, to its start, or a word"),
        ("Ctrl+G", "write the message in your editor"),
        ("Ctrl+L", "clear the screen"),
        ("Ctrl+C", "stop the reply"),
        ("Ctrl+D", "leave"),
    ],
}


class Chat:
    def __init__(self, chat_client: ChatClient, shown: Json) -> None:
        self.is_over = False
        self.keeps_history = chat_client.client.config.keeps_history
        self._chat_client, self._shown = chat_client, shown
        self._system = ""
        self._messages: list[Json] = []

    def handle(self, text: str, is_quoted: bool = False) -> None:
        command, rest = _first_word(text)
        # A path such as /etc/hosts begins a message.
        if not is_quoted and re.fullmatch(r"/[\w?]*", command):
            self._handle(command, rest)
        elif text.strip():
            self._send(text)

    def _send(self, text: str) -> None:
        system = [{"role": "system", "content": self._system}] if self._system else []
        text, images = with_pictures(text, self._shown)
        question, answer = {"role": "user", "content": text, **images}, {"role": "assistant"}
        messages = [*system, *self._messages, question]
        try:
            with offering_a_cut(": /set truncate lets the oldest turns go, and /clear all"):
                self._chat_client.ask("/api/chat", answer, messages=messages)
        finally:
            if len(answer) > 1:
                self._messages += [question, answer]
        say()

    def _handle(self, command: str, rest: str) -> None:
        client = self._chat_client.client
        match command, rest:
            case "/bye" | "/exit", _:
                self.is_over = True
            case "/clear", _:
                self._messages = []
                say("Cleared session context")
            case "/list", _:
                say(describe.stored_table(client.call("GET", "/api/tags")["models"], rest))
            case "/" | "/?" | "/help", _:
                say(table(_HELP.get(rest.lstrip("/"), _HELP[""]), "  "))
            case "/set" | "/show", "":
                say(table(_HELP[command[1:]], "  "))
            case "/load" | "/save", "":
                raise RequestError(f"{command} needs a model's name after it")
            case "/set", _:
                say(self._set(*_first_word(rest)))
            case "/show", _:
                say(self._show(rest))
            case "/load", _:
                self._load(rest)
            case "/save", _:
                self._save(rest)
            case _:
                raise RequestError(f"{command} is not a command; type /? for help")

    def _set(self, name: str, value: str) -> str:
        chat_client = self._chat_client
        match name:
            case "parameter":
                return self._set_parameter(*_first_word(value))
            case "system" if value:
                self._system = value
                return "Set system message."
            case "history" | "nohistory":
                self.keeps_history = name == "history"
            case "wordwrap" | "nowordwrap":
                chat_client.wraps = name == "wordwrap"
            case "verbose" | "quiet":
                chat_client.verbose = name == "verbose"
            case "truncate" | "notruncate" | "shift" | "noshift":
                chat_client.fields[name.removeprefix("no")] = not name.startswith("no")
            case "think" if "thinking" not in self._shown.get("capabilities", []):
                raise RequestError(f"{chat_client.model} does not support thinking")
            case "think" | "nothink":
                chat_client.fields["think"] = name == "think" and read_think(value or True)
            case "format" | "noformat" if value == ("json" if name == "format" else ""):
                chat_client.fields["format"] = value
            case _:
                raise RequestError(f"/set {name} {value} is not a setting; type /? set for help")
        return f"Set '{f'{name} {value}'.strip()}' mode."

    def _set_parameter(self, name: str, text: str) -> str:
        try:
            values = [value.strip("\"'“”‘’") for value in shlex.split(text, posix=False)]
        except ValueError:
            raise RequestError("a quote is never closed") from None
        if not values or (len(values) > 1 and name != "stop"):
            raise RequestError("write /set parameter NAME VALUE")
        chosen: Json = {}
        for value in values:
            set_parameter(chosen, name, value)
        self._chat_client.options |= chosen
        return f"Set parameter '{name}' to '{', '.join(values)}'"

    def _show(self, part: str) -> str:
        if part == "info":
            return describe.summary(self._shown)
        if part not in describe.PARTS:
            raise RequestError(f"/show {part} is not a command; type /? show for help")
        text = (part == "system" and self._system) or self._shown.get(part, "")
        if part == "parameters" and self._chat_client.options:
            text = (
                f"{text}\nSet here:\n{table(flat_parameters(self._chat_client.options))}".lstrip()
            )
        return text or f"The model has no {part}."

    def _load(self, model: str) -> None:
        chat_client = self._chat_client
        name, shown = find_model(chat_client.client, model)
        chat_client.client.call("POST", "/api/generate", chat_client.request(model=name))
        chat_client.model, self._shown, self._messages = name, shown, []
        if "thinking" not in shown.get("capabilities", []):
            chat_client.fields.pop("think", None)
        say(f"Loaded model '{name}'")

    def _save(self, name: str) -> None:
        messages = [{"role": m["role"], "content": m.get("content", "")} for m in self._messages]
        body = {
            "model": name,
            "from": self._chat_client.model,
            "system": self._system or None,
            "parameters": self._chat_client.options,
            "messages": self._shown.get("messages", []) + messages,
            "stream": False,
        }
        self._chat_client.client.call("POST", "/api/create", body)
        say(f"Created new model '{name}'")


def _first_word(text: str) -> tuple[str, str]:
    first, *rest = text.split(None, 1) or [""]
    return first, "".join(rest).strip()

"""Reads and writes Modelfiles."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.protocol.options import RETIRED, check_option, is_option
from wherry.system.files import decode_text

_SINGLE = ("template", "system", "renderer", "parser", "requires", "draft", "adapter")
_KEYWORDS = ("from", "parameter", "message", "license", "capability", *_SINGLE)
_CAPABILITIES = (
    *("completion", "tools", "insert", "vision", "embedding", "thinking"),
    *("image", "audio", "decision", "speech"),
)
_ROLES = ("system", "user", "assistant")
# Blank lines and comments, then a keyword. PARAMETER and MESSAGE have a second word.
_HEAD = re.compile(
    r"(?:\s|#.*)*+(?:(parameter|message)[^\S\n]+(\S+)|(\S+))?[^\S\n]*", re.IGNORECASE
)
_QUOTES = ('"""', '"')
# A value closes at its first quote if a comment follows that, and otherwise at a line's end.
_QUOTED = {
    q: re.compile(rf"{q}(?:((?s:(?!{q}).)*+){q}[^\S\n]+#.*|((?s:.*?)){q}[^\S\n]*)$", re.MULTILINE)
    for q in _QUOTES
}
_LATER_COMMAND = re.compile(rf"\n[^\S\n]*(#|({'|'.join(_KEYWORDS)})[^\S\n])", re.IGNORECASE)
_COMMENT = re.compile(r"(?<=\S)\s++#(\s|$).*")
_OTHER_QUOTES = re.compile(r"'(?=.*[^']).+'|[‘’‚“”„«].+[‘’“”»\"']")
_LIST = re.compile(r'\[\s*".*"\s*\]|"[^"]+"[,\s]+"[^"]+".*')


@dataclass
class Modelfile:
    # A path or a model's name.
    source: str = ""
    # In the form that /api/create takes.
    fields: Json = field(default_factory=dict)
    # The path of a second FROM.
    projector: str = ""


def parse_modelfile(data: bytes) -> Modelfile:
    modelfile = Modelfile()
    for line, keyword, word, value in _commands(decode_text(data, "the Modelfile")):
        try:
            _apply(modelfile, keyword, word, value)
        except RequestError as error:
            raise _error(line, str(error)) from None
    if not modelfile.source:
        raise RequestError("the Modelfile has no FROM line; add FROM with a model's name or path")
    return modelfile


def _commands(text: str) -> Iterator[tuple[int, str, str, str]]:
    at, line = 0, 1
    while (head := _HEAD.match(text, at)) and (keyword := head[1] or head[3]):
        line += text.count("\n", at, head.end())
        keyword, word = keyword.lower(), (head[2] or "").lower()
        try:
            at, value = _value_at(text, head.end(), keyword, word)
        except RequestError as error:
            raise _error(line, str(error)) from None
        yield line, keyword, word, value
        line += text.count("\n", head.end(), at)


def _value_at(text: str, start: int, keyword: str, word: str) -> tuple[int, str]:
    """The end and the text of the value that starts there. One that may be a slip is refused."""
    end = text.find("\n", start)
    end = len(text) if end < 0 else end
    rest = text[start:end].strip()
    if word == "stop" and _LIST.fullmatch(rest):
        raise RequestError("it lists several stop strings; give each a PARAMETER line of its own")
    if quote := next((quote for quote in _QUOTES if rest.startswith(quote)), None):
        if not (quoted := _QUOTED[quote].match(text, start)):
            raise RequestError(f"its {quote} is never closed; end a line with {quote}")
        value = quoted[1] or quoted[2] or ""
        if quote in value and _LATER_COMMAND.search(value):
            raise RequestError(
                f"its {quote} runs on into later commands; end the value's last line with {quote}"
            )
        return quoted.end(), value
    if not rest and keyword in _KEYWORDS:
        raise RequestError(f"{keyword.upper()} lacks its value")
    if (word == "stop" or keyword == "template") and _OTHER_QUOTES.fullmatch(rest):
        raise RequestError('only " quotes a value; put that in place of its quotes, or around them')
    if word == "stop" and _COMMENT.search(rest):
        raise RequestError('its # may begin a comment; put the stop string between " marks')
    return end, _COMMENT.sub("", rest) if keyword == "parameter" else rest


def _apply(modelfile: Modelfile, keyword: str, word: str, value: str) -> None:
    fields = modelfile.fields
    if (keyword == "from" and modelfile.projector) or keyword == "adapter" in fields:
        raise RequestError("a model has one projector and one adapter at most; remove this line")
    if keyword == "from" and modelfile.source:
        modelfile.projector = value
    elif keyword == "from":
        modelfile.source = value
    elif keyword in _SINGLE:
        fields[keyword] = value
    elif keyword == "license":
        fields.setdefault("license", []).append(value)
    elif keyword == "capability":
        fields.setdefault("capabilities", []).append(check_capability(value))
    elif keyword == "message":
        if word not in _ROLES:
            raise RequestError(f"a MESSAGE's role is one of {', '.join(_ROLES)}, not {word!r}")
        fields.setdefault("messages", []).append({"role": word, "content": value})
    elif keyword == "parameter":
        set_parameter(fields.setdefault("parameters", {}), word, value)
    else:
        known = ", ".join(map(str.upper, _KEYWORDS))
        raise RequestError(f"{keyword[:40]!r} is not a command; use one of {known}")


def check_capability(name: str) -> str:
    if name not in _CAPABILITIES:
        raise RequestError(f"{name[:40]!r} is no capability; use one of {', '.join(_CAPABILITIES)}")
    return name


def set_parameter(parameters: Json, name: str, text: str) -> None:
    if name == "stop":
        parameters.setdefault("stop", []).append(text)
    elif is_option(name):
        # Go reads .5 and +1 as numbers, and JSON does not.
        number = re.sub(r"^(-?)\.", r"\g<1>0.", text.lower().removeprefix("+"))
        parameters[name] = check_option(name, number, from_text=True)
    elif name in RETIRED:
        parameters[name] = text
    else:
        raise RequestError(f"{name!r} is not a parameter; check its spelling")


def _error(line: int, problem: str) -> RequestError:
    return RequestError(f"line {line} of the Modelfile: {problem}")


def format_modelfile(modelfile: Modelfile, name: str) -> str:
    """A Modelfile that makes the stored model `name` again.

    There are no escapes, so some values cannot be written. Then, or with no source, the text
    builds on that model.
    """
    fields = modelfile.fields
    groups = [[(keyword.upper(), fields[keyword])] for keyword in _SINGLE if fields.get(keyword)]
    for option, value in fields.get("parameters", {}).items():
        if is_option(option):
            values = (item for _, item in flat_parameters({option: value}))
            texts = (item if isinstance(item, str) else json.dumps(item) for item in values)
            groups.append([(f"PARAMETER {option}", text) for text in texts])
    groups += [[("CAPABILITY", name)] for name in fields.get("capabilities", [])]
    groups += [[("LICENSE", text)] for text in fields.get("license", [])]
    groups.append([(f"MESSAGE {m['role']}", m["content"]) for m in fields.get("messages", [])])
    if modelfile.projector:
        groups.insert(0, [("FROM", modelfile.projector)])
    written = [[_line(*command) for command in group] for group in groups]
    whole = ["".join(lines) for lines in written if all(lines)]
    source = modelfile.source and _line("FROM", modelfile.source)
    if source and len(whole) == len(groups):
        return "".join(
            [f"# To build on this model by name, write: FROM {name}\n\n", source, *whole]
        )
    head = f"# What a Modelfile cannot spell comes from the stored model.\n\nFROM {name}\n"
    return "".join([head, *whole])


def _line(command: str, value: str) -> str:
    """The first spelling that reads back as the value, or nothing."""
    for quote in ("", '"', '"""'):
        line = f"{command} {quote}{value}{quote}\n"
        with suppress(RequestError, UnicodeError):
            _, keyword, word, read = next(_commands(decode_text(line.encode(), command)))
            _apply(Modelfile(), keyword, word, read)
            if read == value and (quote != '"' or '"' not in value):
                return line
    return ""


def flat_parameters(parameters: Json) -> list[tuple[str, object]]:
    return [
        (name, item)
        for name, value in parameters.items()
        for item in (value if isinstance(value, list) else [value])
    ]

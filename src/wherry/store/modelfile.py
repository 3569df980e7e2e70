"""Reads and writes Modelfiles."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from wherry.errors import RequestError
from wherry.messages import Json
from wherry.options import RETIRED, check_option, is_option

_SINGLE = ("template", "system", "renderer", "parser", "requires", "draft")
_KEYWORDS = ("from", "parameter", "message", "license", *_SINGLE)
_NOT_YET = {"adapter": "adapters"}
_ROLES = ("system", "user", "assistant")
# Blank lines and comments, then a keyword. PARAMETER and MESSAGE have a second word.
_HEAD = re.compile(
    r"(?:\s|#.*)*+(?:(parameter|message)[^\S\n]+(\S+)|(\S+))?[^\S\n]*", re.IGNORECASE
)
_QUOTED = {
    quote: re.compile(rf"{quote}(.*?){quote}[^\S\n]*$", re.DOTALL | re.MULTILINE)
    for quote in ('"""', '"')
}


@dataclass
class Modelfile:
    # A path or a model's name.
    source: str = ""
    # In the form that /api/create takes.
    fields: Json = field(default_factory=dict)


def decode_text(data: bytes) -> str:
    """As editors save it: UTF-8 or UTF-16 or UTF-32, with or without a mark, with any line ends."""
    encoding = json.detect_encoding(data)
    try:
        text = codecs.decode(data, encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"line {line} of the Modelfile is not UTF-8; save it as UTF-8") from None
    return re.sub("\r\n?", "\n", text)


def parse_modelfile(data: bytes) -> Modelfile:
    modelfile = Modelfile()
    for line, keyword, word, value in _commands(decode_text(data)):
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
        quote = next((quote for quote in _QUOTED if text.startswith(quote, head.end())), None)
        if quote is None:
            end = text.find("\n", head.end())
            at = len(text) if end < 0 else end
            value = text[head.end() : at].strip()
        elif quoted := _QUOTED[quote].match(text, head.end()):
            at, value = quoted.end(), quoted[1]
        else:
            raise _error(line, f"its {quote} is never closed; end a line with {quote}")
        if not value and not quote and keyword.lower() in _KEYWORDS:
            raise _error(line, f"{keyword.upper()} lacks its value")
        yield line, keyword.lower(), (head[2] or "").lower(), value
        line += text.count("\n", head.end(), at)


def _apply(modelfile: Modelfile, keyword: str, word: str, value: str) -> None:
    fields = modelfile.fields
    if keyword in _NOT_YET or (keyword == "from" and modelfile.source):
        things = _NOT_YET.get(keyword, "projectors (a second FROM)")
        raise RequestError(f"{things} are not supported yet; remove this line")
    if keyword == "from":
        modelfile.source = value
    elif keyword in _SINGLE:
        fields[keyword] = value
    elif keyword == "license":
        fields.setdefault("license", []).append(value)
    elif keyword == "message":
        if word not in _ROLES:
            raise RequestError(f"a MESSAGE's role is one of {', '.join(_ROLES)}, not {word!r}")
        fields.setdefault("messages", []).append({"role": word, "content": value})
    elif keyword == "parameter":
        set_parameter(fields.setdefault("parameters", {}), word, value)
    else:
        known = ", ".join(map(str.upper, _KEYWORDS))
        raise RequestError(f"{keyword[:40]!r} is not a command; use one of {known}")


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


def format_modelfile(modelfile: Modelfile) -> str:
    fields = modelfile.fields
    commands = [("FROM", modelfile.source)]
    commands += [(keyword.upper(), fields[keyword]) for keyword in _SINGLE if fields.get(keyword)]
    for name, value in flat_parameters(fields.get("parameters", {})):
        if is_option(name):
            commands.append(
                (f"PARAMETER {name}", value if isinstance(value, str) else json.dumps(value))
            )
    commands += [("LICENSE", text) for text in fields.get("license", [])]
    commands += [(f"MESSAGE {m['role']}", m["content"]) for m in fields.get("messages", [])]
    return "".join(f"{command} {_quoted(value)}\n" for command, value in commands)


def flat_parameters(parameters: Json) -> list[tuple[str, object]]:
    return [
        (name, item)
        for name, value in parameters.items()
        for item in (value if isinstance(value, list) else [value])
    ]


def _quoted(value: str) -> str:
    if value and value == value.strip() and "\n" not in value and not value.startswith('"'):
        return value
    # There are no escapes, so the quotes must be ones that end no line of the value.
    quote = '"' if '"' not in value else '"""'
    return f"{quote}{value}{quote}"

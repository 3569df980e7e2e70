"""Jinja as transformers sets it up for chat templates, with bounded work."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from wherry.errors import RequestError
from wherry.text.budget import MAX_CHARACTERS, Budget

_budget: ContextVar[Budget] = ContextVar("budget")
_MAX_INTEGER_BITS = 4096
# These make a text as long as a number that they are given.
_PADDERS = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        _check_call(name, (owner, *args, *kwargs.values()))
        return _measured(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * abs(right) if operator == "**" else left.bit_length()
            if max(bits, right.bit_length()) > _MAX_INTEGER_BITS:
                raise OverflowError("a number is too large")
        elif operator == "*":
            _ensure_room(_extent(left) * _extent(right))
        elif operator == "%":
            _check_call("format", (left,))
        return _measured(super().call_binop(context, operator, left, right))


def _extent(value: object) -> int:
    return len(value) if isinstance(value, Sized) else value if isinstance(value, int) else 1


def _ensure_room(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        _budget.get().spend(characters)


def _check_call(name: str, arguments: tuple[Any, ...]) -> None:
    """Refuse a call whose result would be huge before it is made."""
    _budget.get().step()
    if name in _PADDERS:
        _ensure_room(max(map(_extent, arguments)))
    elif name in ("replace", "join"):
        second, longest = sorted(map(_extent, (1, 1, *arguments)))[-2:]
        _ensure_room(second * longest // 16)
    elif name == "format":
        widths = (re.findall(r"[%:]\D{0,3}(\d+)", a) for a in arguments[:1] if isinstance(a, str))
        _ensure_room(max((int(width) for found in widths for width in found), default=0))


def _measured(value: Any) -> Any:
    # Templates build a prompt by adding to it, so lengths are bounded but not summed.
    _ensure_room(_extent(value) if isinstance(value, Sized) else 0)
    return value


def _counted(items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _budget.get().step()
        yield item


def _guarded(name: str, apply: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(apply)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _check_call(name, (*args, *kwargs.values()))
        return _measured(apply(*args, **kwargs))

    return guarded


def _refuse(message: str) -> NoReturn:
    raise RequestError(f"the model's chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _environment() -> _Sandbox:
    # The optimizer would run filters while compiling, where no budget applies.
    sandbox = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
        optimized=False,
    )
    filters: dict[str, Any] = {**sandbox.filters, "tojson": _to_json}
    sandbox.filters = {name: _guarded(name, apply) for name, apply in filters.items()}
    sandbox.filters |= {"_counted": _counted, "_measured": _measured}
    del sandbox.globals["lipsum"]
    sandbox.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return sandbox


def compile_jinja(source: str) -> Callable[[Mapping[str, object]], str]:
    sandbox = _environment()
    try:
        tree = sandbox.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_counted")
        for join in list(tree.find_all(nodes.Concat)):
            join.nodes = [_filtered(part, "_measured") for part in join.nodes]
        tree.set_environment(sandbox)
        template = sandbox.from_string(tree)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise _broken(error) from None

    def render(variables: Mapping[str, object]) -> str:
        _budget.set(budget := Budget())
        pieces = []
        try:
            for piece in template.generate(variables):
                budget.spend(len(piece))
                pieces.append(piece)
        except RequestError:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise _broken(error) from None
        return "".join(pieces)

    return render


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _broken(error: Exception) -> RequestError:
    return RequestError(
        f"the model's chat template failed ({error}); use raw mode, or give the model a TEMPLATE"
    )

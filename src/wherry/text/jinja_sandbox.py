"""Jinja as transformers sets it up for chat templates, with bounded work."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from wherry.errors import RequestError
from wherry.text.budget import MAX_CHARACTERS, Budget, check_source

_budget: ContextVar[Budget] = ContextVar("budget")
_MAX_INTEGER_BITS = 4096
_ITEM_WEIGHT = 64
# These make a text as long as a number that they are given.
_PADDERS = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        # It can change after it has been weighed.
        return "<Namespace>"


class _Weigher(NodeTransformer):
    """Has every list, tuple and dictionary that a template writes out weighed when it is made."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        is_made = getattr(node, "ctx", "load") == "load"
        is_container = isinstance(node, nodes.List | nodes.Tuple | nodes.Dict)
        return _filtered(node, "_measured") if is_container and is_made else node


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
            _ensure_room(_weight(left) * _weight(right))
        elif operator == "%":
            _check_call("format", (left,))
        return _measured(super().call_binop(context, operator, left, right))


def _extent(value: object) -> int:
    return len(value) if isinstance(value, Sized) else value if isinstance(value, int) else 1


def _weight(value: object) -> int:
    """A value's printed length, roughly.

    A short list can hold a long text, or a list, many times.
    """
    if not isinstance(value, list | tuple | dict):
        return _extent(value)
    total, waiting = 0, [value]
    while waiting and total <= MAX_CHARACTERS:
        _budget.get().check_time()
        container = waiting.pop()
        total += _ITEM_WEIGHT * len(container)
        for item in (*container, *container.values()) if isinstance(container, dict) else container:
            if isinstance(item, list | tuple | dict):
                waiting.append(item)
            elif isinstance(item, str):
                total += len(item)
    return total


def _ensure_room(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        _budget.get().spend(characters)


def _check_call(name: str, arguments: tuple[Any, ...]) -> None:
    """Refuses a call whose result would be huge, before it is made."""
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
    _ensure_room(_weight(value) if isinstance(value, Sized) else 0)
    return value


def _written(value: Any) -> Any:
    """Macros and blocks gather their output before anything else sees it."""
    _budget.get().spend(len(value) if isinstance(value, str) else 0)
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
    # Templates that were written for llama.cpp pass it the result of `map`.
    value = _measured(list(value)) if isinstance(value, Iterator) else value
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
    # Jinja runs a filter on a constant while compiling, unless it takes the context.
    for hook in (_counted, _measured, _written):
        sandbox.filters[hook.__name__] = pass_context(lambda _, value, hook=hook: hook(value))
    del sandbox.globals["lipsum"]
    sandbox.globals |= {
        "namespace": _Namespace,
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return sandbox


def compile_jinja(source: str) -> Callable[[Mapping[str, object]], str]:
    check_source(source)
    sandbox = _environment()
    try:
        tree = _Weigher().visit(sandbox.parse(source))
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_counted")
        for join in list(tree.find_all(nodes.Concat)):
            join.nodes = [_filtered(part, "_measured") for part in join.nodes]
        for output in list(tree.find_all(nodes.Output)):
            output.nodes = [_filtered(part, "_written") for part in output.nodes]
        tree.set_environment(sandbox)
        template = sandbox.from_string(tree)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise _broken(error) from None

    def render(variables: Mapping[str, object]) -> str:
        _budget.set(Budget())
        try:
            return template.render(variables)
        except RequestError:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise _broken(error) from None

    return render


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _broken(error: Exception) -> RequestError:
    return RequestError(
        f"the model's chat template failed ({error}); use raw mode, or give the model a TEMPLATE"
    )

"""The tree of a parsed template."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Constant:
    value: object


@dataclass(frozen=True)
class Path:
    """Fields looked up from a variable (the dot is the variable `.`) or a pipeline's result."""

    start: "str | Pipeline"
    fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expression", ...] = ()


Expression = Constant | Path | Call


@dataclass(frozen=True)
class Pipeline:
    """Each command's result is the last argument of the next."""

    commands: tuple[Expression, ...]
    variables: tuple[str, ...] = ()
    declares: bool = False
    line: int = 0


@dataclass(frozen=True)
class Block:
    keyword: Literal["if", "with", "range"]
    pipeline: Pipeline
    body: tuple["Node", ...]
    otherwise: tuple["Node", ...] = ()


@dataclass(frozen=True)
class Jump:
    keyword: str


@dataclass(frozen=True)
class Include:
    name: str
    pipeline: Pipeline | None


# Literal text is a plain string.
Node = str | Pipeline | Block | Jump | Include


@dataclass(frozen=True)
class Tree:
    nodes: tuple[Node, ...]
    definitions: dict[str, tuple[Node, ...]]


def walk(nodes: tuple[Node, ...]) -> Iterator[Node]:
    """Every node, in the order of the source."""
    for node in nodes:
        yield node
        if isinstance(node, Block):
            yield from walk(node.body + node.otherwise)


def fields_in(part: Node | Expression | None) -> set[str]:
    """The field names that a node itself mentions, not counting a block's body."""
    match part:
        case Block() | Include():
            return fields_in(part.pipeline)
        case Pipeline():
            return set().union(*map(fields_in, part.commands))
        case Call():
            return set().union(*map(fields_in, part.arguments))
        case Path():
            return {*part.fields, *fields_in(part.start)}
    return set()

"""Cuts a graph into the stages that devices run in turn."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from wherry.graph.graph import Graph
from wherry.graph.ops import Cache, MoeCombine, Op, Rows, Tensor


@dataclass(frozen=True, eq=False)
class Stage:
    """Ops that one device runs without a break."""

    device: str
    ops: tuple[Op, ...]
    # What must be brought from other devices first, and what they will need of it.
    imports: tuple[Tensor, ...] = ()
    exports: tuple[Tensor, ...] = ()


class PageLayout(NamedTuple):
    """A device's part of every page holds only the caches that its own ops use."""

    # By group.
    sizes: tuple[int, ...]
    offsets: dict[Cache, int]


def placed_layers(graph: Graph) -> list[list[Op]]:
    """The layers as placement counts them: those that share a cache, and all between, as one."""
    layers: list[list[Op]] = []
    owners: dict[Cache, int] = {}
    for layer in graph.layers:
        caches = [cache for op in layer for cache in op.parts(Cache)]
        first = min((owners[cache] for cache in caches if cache in owners), default=len(layers))
        layers[first:] = [[op for part in (*layers[first:], layer) for op in part]]
        owners = {cache: min(n, first) for cache, n in owners.items()} | dict.fromkeys(
            caches, first
        )
    return layers


def is_experts(op: Op) -> bool:
    """True for an op of a layer's experts.

    They run on one device, which need not be the layer's.
    """
    return op.out.rows is Rows.EXPERT_TOKENS or isinstance(op, MoeCombine)


def stages_of(graph: Graph, devices: Sequence[str]) -> list[Stage]:
    """`devices` has a device's id for each op."""
    home = {op.out: device for op, device in zip(graph.ops, devices, strict=True)}
    abroad = [(t, home[op.out]) for op in graph.ops for t in op.parts(Tensor)]
    awaited = {(tensor, device) for tensor, device in abroad if home[tensor] != device}
    sent = {tensor for tensor, _ in awaited} | {*graph.side_outputs}
    stages = []
    for device, run in groupby(graph.ops, lambda op: home[op.out]):
        ops = tuple(run)
        read = dict.fromkeys(tensor for op in ops for tensor in op.parts(Tensor))
        imports = tuple(tensor for tensor in read if (tensor, device) in awaited)
        awaited -= {(tensor, device) for tensor in imports}
        stages.append(Stage(device, ops, imports, tuple(op.out for op in ops if op.out in sent)))
    return stages


def page_layout(
    graph: Graph, ops: Iterable[Op], size_of: Callable[[Cache], int] = attrgetter("page_bytes")
) -> PageLayout:
    sizes, offsets = [0] * len(graph.cache_groups), {}
    for cache in dict.fromkeys(cache for op in ops for cache in op.parts(Cache)):
        offsets[cache] = sizes[graph.group_of(cache)]
        sizes[graph.group_of(cache)] += size_of(cache)
    return PageLayout(tuple(sizes), offsets)

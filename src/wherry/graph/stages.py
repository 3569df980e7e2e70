"""Cuts a graph into layers, and into the stages that devices run in turn."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from wherry.graph.graph import Graph
from wherry.graph.ops import Cache, MoeCombine, Op, Rows, Tensor
from wherry.weights.tensor import Weight


@dataclass(frozen=True, eq=False)
class Stage:
    """Ops that one device runs without a break."""

    device: int
    ops: tuple[Op, ...]
    # What must be brought from other devices first, and what they will need of it.
    imports: tuple[Tensor, ...] = ()
    exports: tuple[Tensor, ...] = ()


class PageLayout(NamedTuple):
    """A device's part of every page holds only the caches that its own ops use."""

    # By group.
    sizes: tuple[int, ...]
    offsets: dict[Cache, int]


def layers_of(graph: Graph) -> list[list[Op]]:
    """The embeddings go with the first layer, and the output head with the last.

    Layers that share a cache cannot be parted, so they and those between them count as one.
    """
    layers: list[list[Op]] = [[]]
    blocks, owners = 1, dict[Cache, int]()
    for op in graph.ops:
        for weight in op.parts(Weight):
            if (block := re.match(r"blk\.(\d+)\.", weight.name)) and int(block[1]) == blocks:
                blocks += 1
                layers.append([])
        layers[-1].append(op)
        for cache in op.parts(Cache):
            if (first := owners.setdefault(cache, len(layers) - 1)) < len(layers) - 1:
                layers[first:] = [[op for layer in layers[first:] for op in layer]]
                owners = {other: min(layer, first) for other, layer in owners.items()}
    return layers


def is_experts(op: Op) -> bool:
    """Such ops of a layer run on one device, which need not be the layer's."""
    return op.out.rows is Rows.EXPERT_TOKENS or isinstance(op, MoeCombine)


def stages_of(graph: Graph, devices: Sequence[int]) -> list[Stage]:
    """`devices` has a number for each op."""
    home = {op.out: device for op, device in zip(graph.ops, devices, strict=True)}
    abroad = [(t, home[op.out]) for op in graph.ops for t in op.parts(Tensor)]
    awaited = {(tensor, device) for tensor, device in abroad if home[tensor] != device}
    sent = {tensor for tensor, _ in awaited}
    stages = []
    for device, run in groupby(graph.ops, lambda op: home[op.out]):
        ops = tuple(run)
        read = dict.fromkeys(tensor for op in ops for tensor in op.parts(Tensor))
        imports = tuple(tensor for tensor in read if (tensor, device) in awaited)
        awaited -= {(tensor, device) for tensor in imports}
        stages.append(Stage(device, ops, imports, tuple(op.out for op in ops if op.out in sent)))
    return stages


def page_layout(graph: Graph, ops: Iterable[Op]) -> PageLayout:
    sizes, offsets = [0] * len(graph.cache_groups), {}
    for cache in dict.fromkeys(cache for op in ops for cache in op.parts(Cache)):
        offsets[cache] = sizes[graph.group_of(cache)]
        sizes[graph.group_of(cache)] += cache.page_bytes
    return PageLayout(tuple(sizes), offsets)

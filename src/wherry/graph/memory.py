"""Finds the tensors that can share a buffer."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from wherry.graph.graph import Graph
from wherry.graph.ops import Tensor
from wherry.protocol.step import Capacity

T = TypeVar("T", bound=Hashable)


def share_buffers(graph: Graph) -> dict[Tensor, Tensor]:
    """Maps each tensor to the first one that uses its buffer."""
    outputs = set(graph.outputs.values())
    uses = [(op.out, [t for t in op.parts(Tensor) if t not in outputs]) for op in graph.ops]
    return first_users(uses, lambda tensor: (tensor.width, tensor.rows))


def first_users(
    uses: Sequence[tuple[T, Iterable[T]]], shape_of: Callable[[T], Hashable]
) -> dict[T, T]:
    """Each use writes one value and reads others. A buffer is free after its last reader."""
    last_reader = {value: written for written, read in uses for value in read}
    free: dict[Hashable, list[T]] = defaultdict(list)
    owners: dict[T, T] = {}
    for written, read in uses:
        spare = free[shape_of(written)]
        owners[written] = spare.pop(0) if spare else written
        for value in dict.fromkeys(read):
            if last_reader[value] == written:
                free[shape_of(value)].append(owners[value])
    return owners


def workspace_bytes(graph: Graph, capacity: Capacity) -> int:
    buffers = set(share_buffers(graph).values())
    return sum(4 * tensor.width * graph.max_rows(tensor.rows, capacity) for tensor in buffers)

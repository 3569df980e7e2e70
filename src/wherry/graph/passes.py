"""Rewrites that save work without changing a result."""

from collections import Counter
from dataclasses import fields, replace
from typing import Any

from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.ops import Op, Rows, Tensor


def fuse_residuals(graph: Graph) -> Graph:
    """Folds `x + linear(h)` into the linear op."""
    readers = Counter(tensor for op in graph.ops for tensor in op.parts(Tensor))
    readers.update(graph.outputs.values())

    def fused(layer: tuple[Op, ...]) -> tuple[Op, ...]:
        kept: list[Op] = []
        for op in layer:
            last = kept[-1] if kept else None
            if (
                isinstance(op, ops.Add)
                and isinstance(last, ops.Linear)
                and last.out is op.right
                and last.residual is None
                and readers[last.out] == 1
            ):
                kept[-1] = replace(last, out=op.out, residual=op.left)
            else:
                kept.append(op)
        return tuple(kept)

    return replace(graph, layers=tuple(map(fused, graph.layers)))


def select_rows(graph: Graph, kept_whole: Tensor | None = None) -> Graph:
    """After the last op that needs every token, only the rows whose output is wanted go on."""
    last = next(op for op in reversed(graph.ops) if _needs_every_token(op) or op.out is kept_whole)
    layers: list[list[Op]] = []
    selected: dict[Tensor, Tensor] = {}

    def rows_of(tensor: Tensor) -> Tensor:
        if tensor not in selected:
            selected[tensor] = Tensor(tensor.width, Rows.OUTPUTS)
            layers[-1].append(ops.SelectRows(selected[tensor], tensor))
        return selected[tensor]

    def on_selected_rows(op: Op) -> Op:
        selected[op.out] = Tensor(op.out.width, Rows.OUTPUTS)
        parts = {field.name: getattr(op, field.name) for field in fields(op)}
        tensors: dict[str, Any] = {n: rows_of(t) for n, t in parts.items() if isinstance(t, Tensor)}
        return replace(op, **tensors)

    is_past = False
    for layer in graph.layers:
        layers.append([])
        for op in layer:
            layers[-1].append(on_selected_rows(op) if is_past else op)
            is_past = is_past or op is last
    outputs = {name: t if t is kept_whole else rows_of(t) for name, t in graph.outputs.items()}
    return replace(graph, layers=tuple(map(tuple, layers)), outputs=outputs)


def _needs_every_token(op: Op) -> bool:
    """True if the op writes a cache, or its kernels take no other rows."""
    if isinstance(op, ops.Attention):
        return op.keys is not None
    return isinstance(op, ops.Embed | ops.MoeCombine) or any(op.parts(ops.State))

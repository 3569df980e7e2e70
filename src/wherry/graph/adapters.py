"""Matches a LoRA adapter's matrices, as llama.cpp stores them, to a graph's ops."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed, Linear, Op, Tensor
from wherry.protocol.step import Floats
from wherry.units import round_up
from wherry.weights.derived import derived, origin, outputs_of
from wherry.weights.formats import F16, Runnable
from wherry.weights.gguf_file import GgufFile
from wherry.weights.tensor import Bytes, Weight

MAX_RANK = 1024
_RANK_UNIT, _TABLE_ROWS = 32, 4096


class LowRank(NamedTuple):
    """It adds `scale * x @ down.T @ up.T` to a matmul. For an embedding, `down` is a table."""

    down: Weight
    up: Weight
    scale: float

    @property
    def rank(self) -> int:
        return self.up.columns

    def embedded(self, op: Embed, tokens: list[int] | slice) -> Floats:
        # Row by row, so that a token's numbers do not depend on those beside it.
        change = np.einsum("tr,wr->tw", self.down.rows_at(tokens), self.up.floats())
        rows = op.table.rows_at(tokens) * np.float32(op.scale) + np.float32(self.scale) * change
        return np.asarray(rows, np.float32)


def match_adapter(adapter: GgufFile, base: GgufFile, graph: Graph) -> dict[int, LowRank]:
    """Gives the changes by their ops' places in the graph. Only headers are read."""
    _check_kind(adapter, base)
    alpha = adapter.metadata.number("adapter.lora.alpha", 0)
    unused, changes = set(adapter.weights), {}
    for place, op in enumerate(graph.ops):
        is_table = isinstance(op, Embed) and op.out is graph.inputs["embeddings"]
        if isinstance(op, Embed) and is_table:
            weight = op.table
        elif isinstance(op, Linear) and not op.routing:
            weight = op.weight
        else:
            continue
        whole, rows = origin(weight)
        name = "output.weight" if whole.name == "token_embd.weight" and not is_table else whole.name
        down, up = (adapter.weights.get(f"{name}.lora_{part}") for part in "ab")
        if not (down and up):
            continue
        unused -= {down.name, up.name}
        rank = up.columns
        wanted = ((whole.rows, rank), (whole.columns, rank))
        if (down.shape, up.shape) != (wanted if is_table else (wanted[1][::-1], wanted[0])):
            raise for_another_base(adapter.metadata.source, f"{name} has another shape")
        if rank > MAX_RANK or not all(isinstance(w.format, Runnable) for w in (down, up)):
            raise ModelFileError(
                f"{adapter.metadata.source} has a rank over {MAX_RANK} or an unusual format; "
                "merge it into the weights"
            )
        # The factor of a format with narrow scales is the base's alone.
        own = base.weights.get(whole.name.removesuffix("weight") + "scale")
        scale = op.scale / (own.floats().item() if own else 1) * (alpha / rank if alpha else 1)
        changes[place] = LowRank(down, up if is_table else outputs_of(up, rows, up.name), scale)
    if unused or not changes:
        first = min(unused, default="nothing")
        name = first.rpartition(".lora_")[0] or first
        if name in base.weights:
            raise unsupported(adapter.metadata.source, f"changes {name}, which is no plain matmul")
        raise for_another_base(adapter.metadata.source, f"it changes {name}, which this one lacks")
    return changes


def with_adapter(graph: Graph, changes: dict[int, LowRank]) -> Graph:
    """The graph with the adapter in it as ordinary ops, which every back end runs."""
    places = iter(range(len(graph.ops)))
    layers = (
        tuple(new for op in layer for new in _adapted(op, changes.get(next(places))))
        for layer in graph.layers
    )
    return replace(graph, layers=tuple(layers))


def for_another_base(label: str, reason: str) -> ModelFileError:
    return ModelFileError(
        f"{label} was made for another base model ({reason}); give FROM the model that it was "
        "trained on"
    )


def unsupported(label: str, feature: str) -> ModelFileError:
    return ModelFileError(
        f"{label} {feature}, and wherry runs only plain LoRA; merge it into the weights"
    )


def _check_kind(adapter: GgufFile, base: GgufFile) -> None:
    metadata = adapter.metadata
    if metadata.text("general.type", "model") != "adapter":
        raise ModelFileError(f"{metadata.source} is no adapter; give a LoRA in GGUF or from PEFT")
    if (kind := metadata.text("adapter.type", "lora")) != "lora":
        raise unsupported(metadata.source, f"is of the type {kind}")
    if "adapter.alora.invocation_tokens" in metadata:
        raise unsupported(metadata.source, "is an activated LoRA")
    if adapter.architecture != base.architecture:
        reason = f"one of the family {adapter.architecture}, not {base.architecture}"
        raise for_another_base(metadata.source, reason)


def _adapted(op: Op, change: LowRank | None) -> tuple[Op, ...]:
    if not change:
        return (op,)
    if isinstance(op, Embed):
        return (replace(op, table=_merged(op, change)),)
    assert isinstance(op, Linear)
    rank, rows, name = round_up(change.rank, _RANK_UNIT), op.out.rows, op.weight.name
    down = _padded(f"{name}.lora_a", change.down, (rank, op.x.width))
    up = _padded(f"{name}.lora_b", change.up, (op.out.width, rank))
    plain = replace(op, out=Tensor(op.out.width, rows))
    inner = Linear(Tensor(rank, rows), op.x, down)
    return plain, inner, Linear(op.out, inner.out, up, residual=plain.out, scale=change.scale)


def _padded(name: str, weight: Weight, shape: tuple[int, int]) -> Weight:
    def make() -> Bytes:
        halves = np.zeros(shape, np.float16)
        halves[: weight.rows, : weight.columns] = weight.floats()
        return halves.view(np.uint8)

    return derived(name, F16, shape, make, weight)


def _merged(op: Embed, change: LowRank) -> Weight:
    """A table of its own, since a picture's rows take the place of this op's."""

    def make() -> Bytes:
        halves = np.empty(op.table.shape, np.float16)
        for at in range(0, len(halves), _TABLE_ROWS):
            some = slice(at, at + _TABLE_ROWS)
            halves[some] = change.embedded(op, some) / op.scale
        return halves.view(np.uint8)

    return derived("token_embd.adapted", F16, op.table.shape, make, op.table)

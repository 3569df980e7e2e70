"""Matches a LoRA adapter's matrices, as llama.cpp stores them, to a graph's ops."""

from typing import NamedTuple

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed, Linear
from wherry.protocol.step import Floats
from wherry.weights.derived import origin, outputs_of
from wherry.weights.formats import Runnable
from wherry.weights.gguf_file import GgufFile
from wherry.weights.tensor import Weight

MAX_RANK = 1024


class LowRank(NamedTuple):
    """It adds `scale * x @ down.T @ up.T` to a matmul. For an embedding, `down` is a table."""

    down: Weight
    up: Weight
    scale: float

    @property
    def rank(self) -> int:
        return self.up.columns

    def embedded(self, op: Embed, tokens: list[int]) -> Floats:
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
        elif isinstance(op, Linear) and len(op.weight.shape) == 2:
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
        # Latent attention keeps one of its matrices in two parts.
        if {name, name.replace("_kv_b", "_k_b")} & base.weights.keys():
            raise unsupported(adapter.metadata.source, f"changes {name}, which is no plain matmul")
        raise for_another_base(adapter.metadata.source, f"it changes {name}, which this one lacks")
    return changes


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

"""The parts that vision transformers have in common. Names lack the `v.` that files give them."""

import math
from collections.abc import Callable
from typing import Any, cast, get_args

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.graph import Graph
from wherry.graph.ops import ActivationKind, Blocks, KeyValueCache, RopeConfig, Tensor
from wherry.models.family import HparamValues
from wherry.models.vision.tower import MOST_PATCHES, Tower
from wherry.protocol.step import Floats, FullHistory
from wherry.weights.derived import derived
from wherry.weights.formats import F32
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Bytes, Weight

HALVES = [0.5] * 3
CLIP_MEAN, CLIP_DEVIATION = (
    [0.48145466, 0.4578275, 0.40821073],
    [0.26862954, 0.26130258, 0.27577711],
)
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_LARGEST_PATCH, _LARGEST_MERGE = 64, 8


class Encoder:
    """Builds a tower's first graph. It uses tensors that only some have if they are there."""

    def __init__(self, g: GraphBuilder, activation: ActivationKind, epsilon: float = 1e-6) -> None:
        self.g, self.metadata = g, (metadata := g.metadata.under("vision"))
        self.width, self.heads = map(metadata.size, ("embedding_length", "attention.head_count"))
        self.layers, self.patch = map(metadata.size, ("block_count", "patch_size"))
        self.epsilon = metadata.number("attention.layer_norm_epsilon", epsilon)
        name = metadata.text(
            "activation", "silu" if g.metadata.flag("use_silu", False) else activation
        )
        if name not in get_args(ActivationKind) or self.patch > _LARGEST_PATCH:
            raise metadata.damaged("its tower has an activation or a patch size that none can have")
        self._activation = cast(ActivationKind, name)
        # Each layer is done with its keys before the next one writes its own.
        self._cache: KeyValueCache | None = None

    @property
    def head_size(self) -> int:
        self.g.split_qkv("blk.0", self.width, self.width)
        return self.g.weight("blk.0.attn_q.weight", None, self.width).rows // self.heads

    def patches(self, has_positions: bool) -> Tensor:
        """The convolution is a matmul. A picture is a film whose frames are the same."""
        g, pixels = self.g, 3 * self.patch**2
        frames = [*filter(None, map(g.take, ("patch_embd.weight", "patch_embd.weight.1")))]
        if not frames or any(w.rows * w.columns % (self.width * pixels) for w in frames):
            raise self.metadata.damaged("its patch embedding does not fit its patches")

        def summed() -> Bytes:
            parts = (w.floats().reshape(self.width, 3, -1, self.patch**2).sum(2) for w in frames)
            return np.ascontiguousarray(np.sum([*parts], 0), np.float32).view(np.uint8)

        g.put("patch_embd.weight", derived("patch_embd.weight", F32, (self.width, pixels), summed))
        x = g.linear("patch_embd", g.input("embeddings", pixels))
        return g.add(g.input("positions", self.width), x) if has_positions else x

    def norm(self, name: str, x: Tensor, epsilon: float | None = None) -> Tensor:
        g = self.g
        norm = g.layer_norm if g.optional(f"{name}.bias", x.width) else g.rms_norm
        return norm(name, x, epsilon or self.epsilon)

    def linear(self, name: str, x: Tensor, width: int | None = None) -> Tensor:
        return self._clamped(
            f"{name}.output", self.g.linear(name, self._clamped(f"{name}.input", x), width)
        )

    def layer(
        self, n: int, x: Tensor, rope: RopeConfig | None = None, is_windowed: bool = False
    ) -> Tensor:
        g, block = self.g, f"blk.{n}"
        g.begin_layer(n)
        mixed = self._attention(block, self.norm(f"{block}.ln1", x), rope, is_windowed)
        x = g.add(x, self._after(f"{block}.attn_post_norm", mixed))
        fed = self._feed_forward(block, self.norm(f"{block}.ln2", x))
        x = g.add(x, self._after(f"{block}.ffn_post_norm", fed))
        factor = g.optional(f"{block}.out_scale.weight", 1)
        return g.scale(x, factor.floats().item()) if factor else x

    def graph(self, **outputs: Tensor) -> Graph:
        for name, tensor in outputs.items():
            self.g.output(name, tensor)
        return self.g.for_every_row(MOST_PATCHES)

    def tower(self, mean: list[float], deviation: list[float], resample: int, **rest: Any) -> Tower:
        """The arguments are what holds unless the file says otherwise."""
        self.g.check_all_used()
        metadata = self.metadata.with_defaults({"image_mean": mean, "image_std": deviation})
        mean, deviation = metadata.numbers("image_mean"), metadata.numbers("image_std")
        resample = metadata.integer("resample", resample)
        if {len(mean), len(deviation)} != {3} or 0 in deviation or not 0 <= resample <= 5:
            raise metadata.damaged("its tower's colours or its filter are impossible")
        return Tower(patch=self.patch, resample=resample, mean=mean, deviation=deviation, **rest)

    def merge(self, key: str, usual: int) -> int:
        if (side := self.metadata.size(key, usual)) > _LARGEST_MERGE:
            raise self.metadata.damaged(f"its tower merges {side} by {side} patches")
        return side

    def square_table(self) -> tuple[Weight, int]:
        """The learned positions of a square of patches, and its side."""
        table = self.g.weight("position_embd.weight", None, self.width)
        if (side := math.isqrt(table.rows)) ** 2 != table.rows or table.rows > MOST_PATCHES:
            raise self.metadata.damaged("its tower's positions do not make a square")
        return table, side

    def _attention(
        self, block: str, x: Tensor, rope: RopeConfig | None, is_windowed: bool
    ) -> Tensor:
        g, size = self.g, self.head_size
        g.split_qkv(block, self.width, self.width)
        q = self.linear(f"{block}.attn_q", x, self.heads * size)
        k = self.linear(f"{block}.attn_k", x, self._cache.heads * size if self._cache else None)
        v, scale = self.linear(f"{block}.attn_v", x, k.width), None
        if g.has(f"{block}.attn_q_norm"):
            q, k = (
                g.rms_norm(f"{block}.attn_{p}_norm", t, self.epsilon, size)
                for p, t in zip("qk", (q, k), strict=True)
            )
            v, scale = g.norm_by(size, v, self.epsilon), 1.0
        if k.width % size or (rope and 2 * len(rope.frequencies) != size):
            raise self.metadata.damaged("its tower's heads do not fit together")
        if rope:
            q, k = g.rope(q, size, rope), g.rope(k, size, rope)
        self._cache = self._cache or KeyValueCache("tower", k.width // size, size, FullHistory())
        blocks = Blocks.ALONE if is_windowed else Blocks.IGNORED
        mixed = g.attention(q, k, v, self._cache, causal=is_windowed, scale=scale, blocks=blocks)
        return self.linear(f"{block}.attn_out", mixed, x.width)

    def _feed_forward(self, block: str, x: Tensor) -> Tensor:
        g, up, down = self.g, f"{block}.ffn_up", f"{block}.ffn_down"
        # llama.cpp's earlier files have these two the wrong way round.
        if g.weight(f"{up}.weight", None, None).columns != x.width:
            up, down = down, up
        if g.has(f"{block}.ffn_gate"):
            gate = self.linear(f"{block}.ffn_gate", x)
            hidden = g.activation(self._activation, gate, self.linear(up, x, gate.width))
        else:
            hidden = g.activation(self._activation, self.linear(up, x))
        return self.linear(down, hidden, x.width)

    def _after(self, name: str, x: Tensor) -> Tensor:
        return self.norm(name, x) if self.g.has(name) else x

    def _clamped(self, name: str, x: Tensor) -> Tensor:
        low, high = (self.g.take(f"{name}_{end}") for end in ("min", "max"))
        if not (low or high):
            return x
        most = float(np.finfo(np.float32).max)
        bounds = (
            w.floats().ravel()[0] if w else usual for w, usual in ((low, -most), (high, most))
        )
        return self.g.clamp(x, *(float(np.clip(bound, -most, most)) for bound in bounds))


def axial_rope(heights: Floats, widths: Floats, interleaved: bool = False) -> RopeConfig:
    """The first pairs turn with a patch's row, and the others with its column."""
    axes = (1,) * len(heights) + (2,) * len(widths)
    return RopeConfig((*heights.tolist(), *widths.tolist()), interleaved, axes=axes)


def frequencies(base: float, count: int) -> Floats:
    return np.asarray(max(base, 1.0) ** -(np.arange(count) / count), np.float32)


def converted_sizes(
    vision: Metadata, processor: Metadata, activation: str, names: Callable[[str], str] = str
) -> HparamValues:
    """The keys that every tower has. `names` gives a family's own name for a usual one."""
    activation = vision.text("hidden_act", vision.text("hidden_activation", activation))
    activation = _ACTIVATIONS.get(activation, activation)
    if activation not in get_args(ActivationKind):
        raise ModelFileError(f"its tower uses the activation {activation}")
    found: HparamValues = {
        "activation": activation,
        "embedding_length": vision.size("hidden_size"),
        "feed_forward_length": vision.size("intermediate_size"),
        "block_count": vision.size(names("num_hidden_layers")),
        "attention.head_count": vision.size(names("num_attention_heads")),
        "patch_size": vision.size("patch_size"),
    }
    if processor.flag("do_normalize", True):
        found |= {
            key: processor.numbers(key) for key in ("image_mean", "image_std") if key in processor
        }
    return found | ({"resample": processor.integer("resample")} if "resample" in processor else {})

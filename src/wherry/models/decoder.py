"""The pre-norm decoder with gated feed-forward layers. A family overrides what differs."""

from functools import cached_property

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import ActivationKind, KeyValueCache, RopeConfig, Tensor
from wherry.models import rope
from wherry.models.decoder_config import in_halves
from wherry.models.pooling import pooling_of
from wherry.protocol.step import CacheKind, FullHistory, SlidingWindow
from wherry.weights.derived import Indexes


class Decoder:
    """Tensors that only some models have, such as experts or heads' norms, are used if there."""

    rope_interleaved = False
    activation: ActivationKind = "silu"
    feed_forward_norm = "ffn_norm"
    usual_epsilon: float | None = None
    # Of the scores, if not one over the root of a head's size.
    scale: float | None = None

    def __init__(self, g: GraphBuilder) -> None:
        self.g, self.settings = g, g.metadata
        self.width, self.heads = map(
            self.settings.size, ("embedding_length", "attention.head_count")
        )
        self.epsilon = self.settings.number("attention.layer_norm_rms_epsilon", self.usual_epsilon)
        self.is_causal = self.settings.flag("attention.causal", True)
        blocks = self.settings.size("block_count")
        # The last ones may be there only to draft token tokens.
        self.layers = blocks - max(
            0, min(self.settings.integer("nextn_predict_layers", 0), blocks - 1)
        )
        self.last_caching_layer = self.layers - 1
        g.skip(*(f"blk.{n}." for n in range(self.layers, min(blocks, self.layers + 64))))

    @classmethod
    def build(cls, g: GraphBuilder) -> None:
        decoder = cls(g)
        g.pooling = pooling_of(g.metadata)
        if not (decoder.is_causal or g.pooling):
            raise ModelFileError(
                f"{g.metadata.source} is not causal, and does not say how it pools; choose a model "
                "for generating, or one that sentence-transformers saved"
            )
        x = decoder.embed()
        for layer in range(decoder.layers):
            x = decoder.layer(layer, f"blk.{layer}", x)
        x = decoder.norm("output_norm", g.select_rows(x))
        if g.pooling:
            decoder.embedding_head(x)
        else:
            decoder.head(x)

    def embed(self) -> Tensor:
        return self.g.embed("token_embd", self.width)

    def head(self, x: Tensor) -> Tensor:
        vocabulary = self.g.weight("token_embd.weight", None, self.width).rows
        return self.g.linear("output" if self.g.has("output") else "token_embd", x, vocabulary)

    def embedding_head(self, x: Tensor) -> None:
        if self.g.pooling == "rank":
            raise ModelFileError(
                f"{self.settings.source} is a reranker of a family that wherry runs only for text "
                "and embeddings; choose a reranker of the bert family"
            )
        self.g.skip("output.")

    def norm(self, name: str, x: Tensor, width: int | None = None) -> Tensor:
        return self.g.rms_norm(name, x, self.epsilon, width)

    def layer(self, layer: int, block: str, x: Tensor) -> Tensor:
        g = self.g
        x, mixed = self.narrowed(
            layer, x, self.mix(layer, block, self.norm(f"{block}.attn_norm", x))
        )
        x = g.add(x, g.linear(self.mixer_output(layer, block), mixed, self.width))
        h = self.norm(f"{block}.{self.feed_forward_norm}", x)
        return g.add(x, self.feed_forward(block, h))

    def narrowed(self, layer: int, x: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """Once its last keys and values are cached, a token matters only for its own output."""
        if layer < self.last_caching_layer or self.g.has(f"blk.{self.layers - 1}.ffn_gate_inp"):
            return x, mixed
        return self.g.select_rows(x), self.g.select_rows(mixed)

    def mixer_output(self, layer: int, block: str) -> str:
        return f"{block}.attn_output"

    def mix(self, layer: int, block: str, h: Tensor) -> Tensor:
        g, size = self.g, self.head_size(layer)
        queries, keys = self.heads * size, self.key_heads(layer) * size
        g.split_qkv(block, queries, keys, self.width)
        q = g.linear(f"{block}.attn_q", h, queries)
        k, v = (g.linear(f"{block}.attn_{part}", h, keys) for part in "kv")
        q, k = self.turned(layer, f"{block}.attn_q", q), self.turned(layer, f"{block}.attn_k", k)
        sinks = f"{block}.attn_sinks" if g.has(f"{block}.attn_sinks") else None
        cache = self.cache(layer, block)
        return g.attention(q, k, v, cache, causal=self.is_causal, scale=self.scale, sinks=sinks)

    def turned(self, layer: int, name: str, x: Tensor) -> Tensor:
        size = self.head_size(layer)
        x = self.norm(f"{name}_norm", x, size) if self.g.has(f"{name}_norm") else x
        return self.g.rope(x, size, self.rope_config(layer, is_query=name.endswith("q")))

    def rope_config(self, layer: int, is_query: bool) -> RopeConfig:
        return self.usual_rotation

    @cached_property
    def usual_rotation(self) -> RopeConfig:
        """It is first asked for once the queries' shape has shown the head's size to be true."""
        return rope.rope_config(
            self.g, self.settings.under("rope"), self.head_size(-1), self.rope_interleaved
        )

    def head_size(self, layer: int) -> int:
        return self.settings.size("attention.key_length", self.width // self.heads)

    def key_heads(self, layer: int) -> int:
        return self.settings.size_at("attention.head_count_kv", layer, self.heads)

    def cache(self, layer: int, block: str) -> KeyValueCache:
        shape = self.key_heads(layer), self.head_size(layer)
        return KeyValueCache(block, *shape, self.kind(layer), self.g.cache_format)

    def kind(self, layer: int) -> CacheKind:
        window = self.settings.integer("attention.sliding_window", 0)
        # Half of it lies on each side of a token that sees later ones.
        window = window if self.is_causal or not window else window // 2 + 1
        if 0 < window < self.settings.size("context_length") and self.slides(layer):
            return SlidingWindow(window)
        return FullHistory()

    def slides(self, layer: int, usual_period: int = 0) -> bool:
        """A pattern lists the layers, or is a period that ends with one which does not slide."""
        key = "attention.sliding_window_pattern"
        if self.settings.is_list(key):
            return bool(self.settings.item_at(key, layer))
        period = self.settings.integer(key, usual_period)
        return period < 1 or (layer + 1) % period > 0

    def feed_forward(self, block: str, h: Tensor) -> Tensor:
        if not self.g.has(f"{block}.ffn_gate_inp"):
            return self.gated(f"{block}.ffn_{{}}", h)
        return self.experts(block, h, self.g.linear(f"{block}.ffn_gate_inp", h))

    def gated(self, names: str, h: Tensor) -> Tensor:
        g = self.g
        gate = g.linear(names.format("gate"), h)
        up = g.linear(names.format("up"), h, gate.width)
        return g.linear(names.format("down"), g.activation(self.activation, gate, up), self.width)

    def experts(self, block: str, h: Tensor, scores: Tensor) -> Tensor:
        g, settings = self.g, self.settings
        if g.has(fused := f"{block}.ffn_gate_up_exps"):
            gates, ups = self.gates_and_ups(g.weight(f"{fused}.weight", None, None, None).shape[1])
            g.split(fused, {f"{block}.ffn_gate_exps": gates, f"{block}.ffn_up_exps": ups})
        used, normalizes = (
            settings.size("expert_used_count"),
            settings.flag("norm_top_k_prob", True),
        )
        picks = g.spread(h, scores, used, normalizes)
        gate = g.expert_linear(f"{block}.ffn_gate_exps", picks)
        up = g.expert_linear(f"{block}.ffn_up_exps", picks, gate.width)
        hidden = g.activation(self.activation, gate, up)
        return g.gather(g.expert_linear(f"{block}.ffn_down_exps", hidden, self.width))

    def gates_and_ups(self, rows: int) -> list[Indexes]:
        """Where they lie in a matrix that holds both."""
        return in_halves(rows)

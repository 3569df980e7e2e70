"""The pre-norm decoder with gated feed-forward layers, which several families share."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import KeyValueCache, Rotation, Tensor
from wherry.models import rope
from wherry.models.family import Setting, Translation
from wherry.step import FullHistory, Retention, SlidingWindow
from wherry.weights.metadata import Metadata

TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers.#.input_layernorm": "blk.#.attn_norm",
    "model.layers.#.self_attn.q_proj": "blk.#.attn_q",
    "model.layers.#.self_attn.k_proj": "blk.#.attn_k",
    "model.layers.#.self_attn.v_proj": "blk.#.attn_v",
    "model.layers.#.self_attn.o_proj": "blk.#.attn_output",
    "model.layers.#.self_attn.rotary_emb": None,
    "model.layers.#.post_attention_layernorm": "blk.#.ffn_norm",
    "model.layers.#.mlp.gate_proj": "blk.#.ffn_gate",
    "model.layers.#.mlp.up_proj": "blk.#.ffn_up",
    "model.layers.#.mlp.down_proj": "blk.#.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}


class Decoder:
    def __init__(self, g: GraphBuilder, *, rope_neighbours: bool, norm_heads: bool = False) -> None:
        self._g, self._norm_heads = g, norm_heads
        settings = g.metadata
        if settings.integer("expert_count", 0):
            raise ModelFileError(
                f"{settings.source} is a mixture of experts, which wherry does not run yet; "
                "choose a dense model"
            )
        if settings.integer("pooling_type", 0):
            raise ModelFileError(
                f"{settings.source} is an embedding model of a family that wherry runs only for "
                "generating; choose an embedding model of the bert family"
            )
        self._layers = settings.size("block_count")
        self._width = settings.size("embedding_length")
        self._epsilon = settings.number("attention.layer_norm_rms_epsilon")
        self._heads = settings.size("attention.head_count")
        self._key_heads = settings.size("attention.head_count_kv", self._heads)
        self._head_size = settings.size("attention.key_length", self._width // self._heads)
        # Checked here, so that a false size cannot make the table of frequencies huge.
        g.weight("blk.0.attn_q.weight", self._heads * self._head_size, self._width)
        self._rotation: Rotation = rope.rotation(g, self._head_size, rope_neighbours)

    def build(self) -> None:
        g = self._g
        x = g.embed("token_embd", self._width)
        for layer in range(self._layers):
            block = f"blk.{layer}"
            mixed = self._attention(layer, g.rms_norm(f"{block}.attn_norm", x, self._epsilon))
            if layer == self._layers - 1:
                # Once its last keys and values are cached, a token matters only for its own output.
                x, mixed = g.pick_outputs(x), g.pick_outputs(mixed)
            x = g.add(x, g.linear(f"{block}.attn_output", mixed, self._width))
            x = g.add(
                x, self._feed_forward(block, g.rms_norm(f"{block}.ffn_norm", x, self._epsilon))
            )
        x = g.rms_norm("output_norm", x, self._epsilon)
        vocabulary = g.weight("token_embd.weight", None, self._width).rows
        g.linear("output" if g.has("output") else "token_embd", x, vocabulary)

    def _attention(self, layer: int, h: Tensor) -> Tensor:
        g, block, size = self._g, f"blk.{layer}", self._head_size
        q = g.linear(f"{block}.attn_q", h, self._heads * size)
        k = g.linear(f"{block}.attn_k", h, self._key_heads * size)
        v = g.linear(f"{block}.attn_v", h, self._key_heads * size)
        if self._norm_heads:
            q = g.rms_norm(f"{block}.attn_q_norm", q, self._epsilon, size)
            k = g.rms_norm(f"{block}.attn_k_norm", k, self._epsilon, size)
        q, k = g.rope(q, size, self._rotation), g.rope(k, size, self._rotation)
        cache = KeyValueCache(block, self._key_heads, size, self._retention(layer), g.cache_format)
        return g.attention(q, k, v, cache)

    def _feed_forward(self, block: str, h: Tensor) -> Tensor:
        g = self._g
        gate = g.linear(f"{block}.ffn_gate", h)
        up = g.linear(f"{block}.ffn_up", h, gate.width)
        return g.linear(f"{block}.ffn_down", g.activation("silu", gate, up), self._width)

    def _retention(self, layer: int) -> Retention:
        settings = self._g.metadata
        window = settings.integer("attention.sliding_window", 0)
        slides = settings.items("attention.sliding_window_pattern", bool, [])[layer : layer + 1]
        if 0 < window < settings.size("context_length") and all(slides):
            return SlidingWindow(window)
        return FullHistory()


def head_size(config: Metadata) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def translate(config: Metadata) -> Translation:
    if (activation := config.text("hidden_act", "silu")) != "silu":
        raise ModelFileError(
            f"{config.source} uses the activation {activation}, and wherry runs this family "
            "with silu alone; choose another model"
        )
    heads = config.size("num_attention_heads")
    rotary = rope.translate(config, head_size(config))
    settings: dict[str, Setting] = {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "vocab_size": config.size("vocab_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.size("num_key_value_heads", heads),
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }
    return Translation(settings | _windows(config) | rotary.settings, rotary.extra_tensors)


def _windows(config: Metadata) -> dict[str, Setting]:
    if "sliding_window" not in config or not config.flag("use_sliding_window", True):
        return {}
    first = config.integer("max_window_layers", 0)
    slides = [kind == "sliding_attention" for kind in config.items("layer_types", str, [])]
    slides = slides or [layer >= first for layer in range(config.size("num_hidden_layers"))]
    window: dict[str, Setting] = {"attention.sliding_window": config.size("sliding_window")}
    return window if all(slides) else window | {"attention.sliding_window_pattern": slides}

"""The hyperparameters that decoders have in common, as a GGUF file gives them."""

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import KeyValueCache
from wherry.protocol.step import FullHistory, SlidingWindow


class Hparams:
    def __init__(
        self,
        g: GraphBuilder,
        *,
        epsilon: float | None = None,
        is_causal: bool = True,
        sliding_period: int = 0,
    ) -> None:
        """The keyword arguments are a family's values for keys that its files may leave out."""
        self.metadata = metadata = g.metadata
        self.width, self.heads = map(metadata.size, ("embedding_length", "attention.head_count"))
        self.epsilon = metadata.number("attention.layer_norm_rms_epsilon", epsilon)
        self.is_causal = metadata.flag("attention.causal", is_causal)
        self.blocks = metadata.size("block_count")
        # The last blocks may be there only to draft tokens.
        drafting = metadata.integer("nextn_predict_layers", 0)
        self.layers = self.blocks - max(0, min(drafting, self.blocks - 1))
        self._sliding_period, self._cache_format = sliding_period, g.cache_format

    @property
    def head_size(self) -> int:
        return self.metadata.size("attention.key_length", self.width // self.heads)

    def kv_heads(self, layer: int) -> int:
        """A draft head's layer, which a list may lack, has as many as the last."""
        own = min(layer, self.layers - 1)
        return self.metadata.size_at("attention.head_count_kv", own, self.heads)

    def is_sliding(self, layer: int) -> bool:
        """A pattern lists the layers, or is a period that ends with one which does not slide."""
        key = "attention.sliding_window_pattern"
        if self.metadata.integer("attention.sliding_window", 0) <= 0:
            return False
        if self.metadata.is_list(key):
            return bool(self.metadata.item_at(key, layer))
        period = self.metadata.integer(key, self._sliding_period)
        return period < 1 or (layer + 1) % period > 0

    def kv_cache(self, layer: int, heads: int, head_size: int) -> KeyValueCache:
        window = self.metadata.integer("attention.sliding_window", 0)
        # Half of it lies on each side of a token that sees later ones.
        window = window if self.is_causal else window // 2 + 1
        slides = self.is_sliding(layer) and window < self.metadata.size("context_length")
        kind = SlidingWindow(window) if slides else FullHistory()
        return KeyValueCache(f"blk.{layer}", heads, head_size, kind, self._cache_format)

"""The shape of one attention op, as its kernels are compiled for it."""

from dataclasses import dataclass

from wherry.graph.ops import Attention
from wherry.protocol.step import CACHE_BLOCK, PAGE_TOKENS, head_bytes
from wherry.units import ceil_div, power_of_two


@dataclass(frozen=True)
class Heads:
    """`count` heads of keys and values, each shared by `gqa_ratio` query heads.

    For each head, a page holds its 16 keys and then its 16 values. In q8_0, each of those two
    halves ends with its scales.
    """

    count: int
    size: int
    gqa_ratio: int
    is_bytes: bool

    @classmethod
    def of(cls, op: Attention) -> "Heads":
        cache = op.cache
        return cls(cache.heads, cache.head_size, op.gqa_ratio, cache.format == "q8_0")

    @property
    def columns(self) -> int:
        return power_of_two(max(CACHE_BLOCK, self.size))

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, CACHE_BLOCK)

    @property
    def half_bytes(self) -> int:
        return PAGE_TOKENS * head_bytes(self.size, "q8_0" if self.is_bytes else "f16")

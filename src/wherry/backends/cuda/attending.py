"""The launches of one attention op."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.arena import Arena
from wherry.backends.cuda.buffers import Buffer, Buffers
from wherry.backends.cuda.cards import Card
from wherry.backends.cuda.device import Device, Launch
from wherry.backends.cuda.fusion import Attending
from wherry.backends.cuda.heads import Heads
from wherry.backends.cuda.inputs import Shape, StepInputs
from wherry.backends.cuda.kernels.attention import attend, merge
from wherry.backends.cuda.kernels.pages import remember
from wherry.graph.ops import Attention, Graph, Op, Rows
from wherry.graph.stages import PageLayout
from wherry.step import Limits, SlidingWindow
from wherry.units import ceil_div

_UNBOUNDED = 1 << 30
_Arguments = dict[str, object]


def span_tokens(card: Card, ops: Iterable[Op]) -> tuple[int, int]:
    """The most tokens in a short span and in a long one, such that every op's tile holds them."""
    shapes = {Heads.of(op) for op in ops if isinstance(op, Attention)}
    short, long = (
        min((tiles.attention_tile(card, h, kind).rows // h.sharing for h in shapes), default=1)
        for kind in (False, True)
    )
    return short, long


class AttentionLowering:
    def __init__(
        self,
        graph: Graph,
        layout: PageLayout,
        limits: Limits,
        device: Device,
        inputs: StepInputs,
        arena: Arena,
    ) -> None:
        self._graph, self._layout, self._inputs, self._arena = graph, layout, inputs, arena
        self._card, self._place, self._capacity = device.card, device.place, limits.step_tokens
        # The queries when they are turned, and the parts of split spans.
        self._scratch: dict[Heads, tuple[torch.Tensor, tuple[torch.Tensor, ...]]] = {}

    def lower(
        self,
        op: Attending,
        buffers: Buffers,
        gains: Sequence[torch.Tensor | None],
        angles: Buffer | None,
    ) -> Callable[[Shape], Iterator[Launch]]:
        heads, cache, inputs = Heads.of(op.op), op.op.cache, self._inputs
        queries, partials = self._scratch_for(heads)
        group, memory = self._graph.group_of(cache), self._arena.memory
        own = memory[self._layout.offsets[cache] :]
        pages = own, own.view(torch.float16)
        norms, rope = (op.queries.norm, op.keys.norm), op.queries.rope
        remembering = {
            "queries_out": queries,
            "cache": pages,
            **{
                name: buffers.wide(*getattr(op, name)[:2]) for name in ("queries", "keys", "values")
            },
            "gains": tuple(partials[0] if gain is None else gain for gain in gains),
            "epsilons": tuple(float(norm.epsilon if norm else 0) for norm in norms),
            "angles": angles or (partials[0], 0),
            "pages": inputs["pages", group],
            "slots": inputs["slots"],
            "count": inputs[Rows.TOKENS],
            "NORMS": tuple(norm is not None for norm in norms),
            "PAIRS": len(rope.rotation.frequencies) if rope else 0,
            "NEIGHBOURS": bool(rope and rope.rotation.neighbours),
        }
        merging: _Arguments = {"out": buffers.written(op.out), "partials": partials, "H": heads}
        retention = cache.retention
        attending = merging | {
            "queries": queries,
            "cache": pages,
            "tables": inputs["tables"],
            "window": retention.tokens if isinstance(retention, SlidingWindow) else _UNBOUNDED,
            "ahead": 0 if op.op.causal else _UNBOUNDED,
            "scale": float(op.op.scale),
        }
        return partial(self._launches, heads, group, remembering, attending, merging)

    def _launches(
        self,
        heads: Heads,
        group: int,
        remembering: _Arguments,
        attending: _Arguments,
        merging: _Arguments,
        shape: Shape,
    ) -> Iterator[Launch]:
        # It holds a head's values, their partners, and a cosine and a sine for each.
        at_once = tiles.rows_at_once(self._card, 4 * heads.columns, shape.tokens)
        grid = ceil_div(shape.tokens, at_once), heads.count * (heads.sharing + 1)
        yield Launch(remember, grid, remembering | {"H": heads, "TOKENS": at_once})
        for kind, count in enumerate(shape.spans):
            if not count:
                continue
            tile = tiles.attention_tile(self._card, heads, is_prompt=bool(kind))
            splits = tiles.attention_splits(self._card, count * heads.count)
            spans = {"spans": self._inputs["spans", group, kind]}
            tiling = {"ROWS": tile.rows, "KEYS": tile.keys}
            pacing = {"num_warps": tile.warps, "num_stages": tile.stages}
            yield Launch(attend, (count, heads.count, splits), attending | spans | tiling | pacing)
            if splits > 1:
                sizes = {"splits": splits, "rows": tile.rows, "SPLITS": tiles.MOST_SPLITS}
                yield Launch(merge, (count, heads.count, tile.rows), merging | spans | sizes)

    def _scratch_for(self, heads: Heads) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        if heads not in self._scratch:
            width = heads.count * heads.sharing * heads.size
            queries = torch.empty((self._capacity, width), dtype=torch.float16, device=self._place)
            tile = tiles.attention_tile(self._card, heads, is_prompt=True)
            rows = tiles.attention_programs(self._card) * tile.rows
            sizes = rows * heads.columns, rows, rows
            self._scratch[heads] = queries, tuple(torch.empty(n, device=self._place) for n in sizes)
        return self._scratch[heads]

"""The launches of attention ops."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.buffers import Buffer
from wherry.backends.cuda.cards import Card
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.fusion import Attending
from wherry.backends.cuda.heads import Heads
from wherry.backends.cuda.inputs import Shape
from wherry.backends.cuda.kernels.attention import attend, merge
from wherry.backends.cuda.kernels.pages import remember
from wherry.backends.cuda.kernels.rows import angles
from wherry.backends.cuda.kernels.values import HIDDEN
from wherry.backends.cuda.launching import Arguments, Launcher, Workshop
from wherry.graph.ops import Attention, Op, Rotation, Rows
from wherry.units import ceil_div, power_of_two


def span_tokens(card: Card, ops: Iterable[Op]) -> tuple[int, int]:
    """The most tokens in a short span and in a long one, such that every op's tile holds them."""
    shapes = {Heads.of(op) for op in ops if isinstance(op, Attention)}
    short, long = (
        min((tiles.attention_tile(card, h, kind).rows // h.sharing for h in shapes), default=usual)
        for kind, usual in ((False, 1), (True, 1024))
    )
    return short, long


class AttentionLowering:
    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._angles: dict[tuple[Rotation, Rows], Buffer] = {}
        # The queries when they are turned, and the parts of split spans.
        self._scratch: dict[Heads, tuple[torch.Tensor, tuple[torch.Tensor, ...]]] = {}

    def lower(self, op: Attending) -> Iterator[Launcher]:
        shop, heads, cache, rows = self._shop, Heads.of(op.op), op.op.cache, op.out.rows
        for part in filter(None, (op.queries, op.keys)):
            if part.rope and (part.rope.rotation, rows) not in self._angles:
                yield self._work_out_angles(part.rope.rotation, rows)
        queries, partials = self._scratch_for(heads)
        group, own = shop.graph.group_of(cache), shop.pages_of(cache)
        paging = {"cache": (own, own.view(torch.float16)), "H": heads}
        remembering = (
            paging
            | self._shaping(op, partials[0])
            | {
                "queries_out": queries,
                "pages": shop.inputs["pages", group],
                "slots": shop.inputs["slots"],
                "count": shop.inputs[rows],
            }
        )
        yield partial(_remember, shop.card, heads, rows, bool(op.keys), remembering)
        sinks = shop.empty(heads.count * heads.sharing).fill_(HIDDEN.value)
        merging = {"out": shop.buffers.written(op.out), "partials": partials, "H": heads}
        attending = (
            merging
            | paging
            | {
                "queries": queries,
                "sinks": shop.uploader.vector(op.op.sinks) if op.op.sinks else sinks,
                "tables": shop.inputs["tables"],
                "window": op.op.window,
                "ahead": op.op.ahead,
                "scale": float(op.op.scale),
            }
        )
        spans = [shop.inputs["spans", rows, group, kind] for kind in (0, 1)]
        yield partial(
            _attend,
            shop.card,
            heads,
            shop.graph.attending_rows.index(rows),
            spans,
            attending,
            merging,
        )

    def _shaping(self, op: Attending, unused: torch.Tensor) -> Arguments:
        shop, turned = self._shop, (op.queries, op.keys or op.queries)
        rotation = op.queries.rope and op.queries.rope.rotation
        sources = {name: getattr(op, name) or op.queries for name in ("queries", "keys", "values")}
        return {name: shop.buffers.wide(p.tensor, p.column) for name, p in sources.items()} | {
            "gains": tuple(shop.uploader.vector(p.norm.gain) if p.norm else unused for p in turned),
            "epsilons": tuple(float(p.norm.epsilon if p.norm else 0) for p in turned),
            "angles": tuple(
                self._angles[p.rope.rotation, op.out.rows] if p.rope else (unused, 0)
                for p in turned
            ),
            "NORMS": tuple(part.norm is not None for part in turned),
            "PAIRS": len(rotation.frequencies) if rotation else 0,
            "NEIGHBOURS": bool(rotation and rotation.neighbours),
        }

    def _work_out_angles(self, rotation: Rotation, rows: Rows) -> Launcher:
        shop, pairs = self._shop, len(rotation.frequencies)
        out = self._angles[rotation, rows] = (
            shop.empty(shop.limits.step_tokens, 2 * pairs),
            2 * pairs,
        )
        return shop.each_row(
            angles,
            rows,
            out=out,
            positions=shop.inputs["positions", rows],
            segments=shop.inputs["segments", rows],
            frequencies=out[0].new_tensor(rotation.by_segment),
            gains=out[0].new_tensor(rotation.gains),
            pairs=pairs,
            gain_span=rotation.gain_span,
            COLUMNS=power_of_two(pairs),
        )

    def _scratch_for(self, heads: Heads) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        if heads not in self._scratch:
            shop, width = self._shop, heads.count * heads.sharing * heads.size
            queries = shop.empty(shop.limits.step_tokens, width, dtype=torch.float16)
            tile = tiles.attention_tile(shop.card, heads, is_prompt=True)
            rows = tiles.attention_programs(shop.card) * tile.rows
            self._scratch[heads] = (
                queries,
                tuple(map(shop.empty, (rows * heads.columns, rows, rows))),
            )
        return self._scratch[heads]


def _remember(
    card: Card, heads: Heads, rows: Rows, has_keys: bool, arguments: Arguments, shape: Shape
) -> Iterator[Launch]:
    if count := shape.count(rows):
        # It holds a head's values, their partners, and a cosine and a sine for each.
        at_once = tiles.rows_at_once(card, 4 * heads.columns, count)
        grid = ceil_div(count, at_once), heads.count * (heads.sharing + has_keys)
        yield Launch(remember, grid, arguments | {"TOKENS": at_once})


def _attend(
    card: Card,
    heads: Heads,
    which_rows: int,
    records: list[torch.Tensor],
    attending: Arguments,
    merging: Arguments,
    shape: Shape,
) -> Iterator[Launch]:
    for kind, count in enumerate(shape.spans[which_rows]):
        if not count:
            continue
        tile = tiles.attention_tile(card, heads, is_prompt=bool(kind))
        splits, spans = tiles.attention_splits(card, count * heads.count), {"spans": records[kind]}
        tiling = {"ROWS": tile.rows, "KEYS": tile.keys}
        pacing = {"num_warps": tile.warps, "num_stages": tile.stages}
        yield Launch(attend, (count, heads.count, splits), attending | spans | tiling | pacing)
        if splits > 1:
            sizes = {"splits": splits, "rows": tile.rows, "SPLITS": tiles.MOST_SPLITS}
            yield Launch(merge, (count, heads.count, tile.rows), merging | spans | sizes)

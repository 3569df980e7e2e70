"""Packs a LoRA adapter for the kernels, and adds their calls to a stage's."""

from collections.abc import Iterator, Mapping
from itertools import cycle, groupby

import numpy as np

from wherry.backends.batch import Batch
from wherry.backends.cpu.commands import Call, CommandList, Count, Work
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.kernels import low_rank
from wherry.backends.cpu.kernels.rows import PADDING, PIECE
from wherry.graph.adapters import LowRank
from wherry.graph.graph import Graph
from wherry.graph.ops import Linear, Op, Rows, Tensor
from wherry.protocol.step import Capacity
from wherry.system.native import Memory
from wherry.units import ceil_div, round_up

_CACHE_LINE = 64


def packed(graph: Graph, changes: Mapping[int, LowRank]) -> Memory:
    records = np.zeros((len(graph.ops), 3), np.int64)
    own = {n: change for n, change in changes.items() if isinstance(graph.ops[n], Linear)}
    end = round_up(records.nbytes, _CACHE_LINE)
    for place, change in own.items():
        rank = round_up(change.rank, low_rank.RANK_UNIT)
        middle = end + round_up(2 * rank * change.down.columns, _CACHE_LINE)
        records[place] = end, middle, rank
        end = middle + 2 * rank * round_up(change.up.rows, PADDING)
    memory = Memory(end)
    memory.bytes[: records.nbytes] = records.view(np.uint8).ravel()
    for place, change in own.items():
        start, middle, rank = records[place]
        down, up = change.down.floats(), change.scale * change.up.floats()
        up = np.pad(up, ((0, -len(up) % PADDING), (0, rank - change.rank)))
        for at, floats in (start, down), (middle, up.reshape(-1, PADDING, rank).swapaxes(1, 2)):
            halves = floats.astype(np.float16).ravel()
            memory.bytes[at : at + halves.nbytes] = halves.view(np.uint8)
        for weight in change.down, change.up:
            weight.release(range(weight.rows))
    return memory


class AdaptedCommands:
    """A stage's calls, with those of LoRA around each matmul. Only steps with an adapter run it."""

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        compiler: Compiler,
        buffers: Mapping[Tensor, Memory],
        plain: CommandList,
        main_ops: Mapping[int, list[Op]],
    ) -> None:
        self._counts = {rows: Count() for rows in (Rows.TOKENS, Rows.OUTPUTS)}
        self._spans = {
            rows: Memory(capacity.step_tokens * low_rank.SPAN_BYTES) for rows in self._counts
        }
        # With two, one op's first half need not wait for the last one's second.
        inners = cycle([Memory(capacity.step_tokens * low_rank.INNER_STRIDE) for _ in range(2)])
        places = {op.out: place for place, op in enumerate(graph.ops)}
        calls: list[Call] = []
        self.main_ops: dict[int, list[Op]] = {}
        for n, call in enumerate(plain.calls):
            op = next(iter(main_ops.get(n, ())), None)
            if not isinstance(op, Linear) or op.routing:
                self.main_ops[len(calls)] = main_ops.get(n, [])
                calls.append(call)
                continue
            inner, count, width = next(inners), self._counts[op.out.rows], op.out.width
            spans, record = self._spans[op.out.rows], places[op.out] * low_rank.RECORD_BYTES
            down = compiler.compiled(low_rank.lora_down, op.x.width)
            up, pieces = (
                compiler.compiled(low_rank.lora_up, width),
                Work(count, ceil_div(width, PIECE)),
            )
            self.main_ops[len(calls) + 1] = [op]
            calls += (
                Call(
                    down, Work(count), inner, {"x": buffers[op.x], "spans": spans, "record": record}
                ),
                call,
                Call(up, pieces, call.out, {"inner": inner, "spans": spans, "record": record}),
            )
        self.commands = CommandList(calls)

    def write(self, batch: Batch) -> None:
        for rows, count in self._counts.items():
            fields = [field for span in _spans(batch, rows) for field in span]
            self._spans[rows].bytes.view(np.int64)[: len(fields)] = fields
            count.set(len(fields) // 3)


def _spans(batch: Batch, rows: Rows) -> Iterator[tuple[int, int, int]]:
    chunks, row = batch.step.chunks, 0
    for adapter, neighbours in groupby(chunks, lambda chunk: chunk.adapter):
        end = row + sum(len(c.tokens) if rows is Rows.TOKENS else c.outputs for c in neighbours)
        if adapter:
            for first in range(row, end, low_rank.SPAN_ROWS):
                yield first, min(low_rank.SPAN_ROWS, end - first), adapter.packed.address
        row = end

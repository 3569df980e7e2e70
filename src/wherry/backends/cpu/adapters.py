"""Adds the calls of LoRA adapters to a stage's."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np

from wherry.backends.adapters import RECORD_BYTES
from wherry.backends.batch import Batch
from wherry.backends.cpu.commands import Call, CommandList, Count, Work
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.kernels import low_rank
from wherry.backends.cpu.kernels.rows import PIECE
from wherry.graph.graph import Graph
from wherry.graph.ops import Linear, Op, Rows, Tensor
from wherry.protocol.step import Capacity
from wherry.system.native import Memory
from wherry.units import ceil_div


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
        calls: list[Call] = []
        self.main_ops: dict[int, list[Op]] = {}
        for n, call in enumerate(plain.calls):
            op = next(iter(main_ops.get(n, ())), None)
            if not isinstance(op, Linear) or len(op.weight.shape) > 2:
                self.main_ops[len(calls)] = main_ops.get(n, [])
                calls.append(call)
                continue
            inner, count, width = next(inners), self._counts[op.out.rows], op.out.width
            spans, record = self._spans[op.out.rows], graph.places[op.out] * RECORD_BYTES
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
            spans = batch.adapter_spans(rows, low_rank.SPAN_ROWS)
            fields = [
                n for at, length, own in spans if own for n in (at, length, own.packed.address)
            ]
            self._spans[rows].bytes.view(np.int64)[: len(fields)] = fields
            count.set(len(fields) // 3)

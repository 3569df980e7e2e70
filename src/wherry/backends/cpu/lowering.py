"""Turns a graph's ops into kernel calls on fixed buffers."""

from collections.abc import Callable, Sequence

import numpy as np

from wherry.backends.cpu.inputs import SPLIT_TOKENS, StepInputs
from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.jit import Code, compiled
from wherry.backends.cpu.kernels import attention, rows
from wherry.backends.cpu.kernels.embed import embed
from wherry.backends.cpu.kernels.pages import SEGMENT, Heads, remember
from wherry.backends.cpu.kernels.product import product
from wherry.backends.cpu.kernels.quantize import quantize
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.lang import Kernel
from wherry.backends.cpu.panels import Activations, FloatPanel, IntegerPanel
from wherry.backends.cpu.system import Memory
from wherry.backends.cpu.tape import Argument, Call, Tape, Work
from wherry.backends.cpu.weights import Matrix, padded_vector
from wherry.graph import ops
from wherry.graph.memory import row_capacity, share_buffers
from wherry.graph.ops import Graph, Op, Rotation, Rows, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.step import Limits, SlidingWindow
from wherry.units import ceil_div, round_up
from wherry.weights.tensor import Bytes, Weight

# The most weights that a thread takes at once. Floats are read again for each tile of tokens, so
# they must stay in its second-level cache. Integers are read once, and long streams are faster.
_SHARE_BYTES = {FloatPanel: 256 << 10, IntegerPanel: 4 << 20}
_UNBOUNDED = 1 << 31


class Lowering:
    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        limits: Limits,
        isa: Isa,
        matrices: dict[Weight, Matrix],
        threads: int,
    ) -> None:
        self._graph, self._limits, self._isa, self._matrices = graph, limits, isa, matrices
        own = [op for stage in stages for op in stage.ops]
        self._layout = page_layout(graph, own)
        shapes = {_heads(op) for op in own if isinstance(op, ops.Attention)}
        span_tokens = min((heads.span_tokens for heads in shapes), default=1)
        fewest_heads = min((heads.count for heads in shapes), default=1)
        self.inputs = StepInputs(
            graph, self._layout, limits, span_tokens, ceil_div(2 * threads - 1, fewest_heads)
        )
        partials = SPLIT_TOKENS * ceil_div(limits.context, SEGMENT)
        self._partials = {
            h: Memory(partials * h.count * h.sharing * attention.partial_bytes(h)) for h in shapes
        }
        owners = share_buffers(graph)
        memory = {owner: self._rows(owner.width, owner.rows) for owner in set(owners.values())}
        self.buffers = {tensor: memory[owner] for tensor, owner in owners.items()}
        self._calls: list[Call] = []
        # The tape holds only their addresses.
        self._tables: list[Bytes] = []
        self._angles: dict[Rotation, Memory] = {}
        # For each shape of tiles, their buffer and the tensor that it holds at present.
        self._tiles: dict[tuple[Activations, int], Memory] = {}
        self._tiled: dict[Memory, Tensor] = {}
        self.tapes = {stage: self._tape(stage) for stage in stages}

    def _tape(self, stage: Stage) -> Tape:
        self._calls = []
        for op in stage.ops:
            self._lower(op)
        return Tape(self._calls)

    def _lower(self, op: Op) -> None:
        inputs, width = self.inputs, op.out.width
        match op:
            case ops.Embed():
                self._tables.append(op.table.raw())
                self._each_row(
                    op,
                    self._code(embed, op.table.format, width),
                    table=self._tables[-1].ctypes.data,
                    ids={"token": inputs.ids, "position": inputs.positions}.get(
                        op.by, inputs.segments
                    ),
                    is_given=inputs.is_given if op.by == "token" else inputs.zeros,
                    given=inputs.given,
                )
            case ops.Norm():
                code = self._code(rows.norm, width, op.gain.columns, op.bias is not None)
                gain, bias = _vector(op.gain), _vector(op.bias) if op.bias else None
                self._each_row(op, code, x=op.x, gain=gain, bias=bias, epsilon=op.epsilon)
            case ops.Linear():
                self._linear(op)
            case ops.Rope():
                pairs = len(op.rotation.frequencies)
                code = self._code(rows.rope, width, op.head_size, pairs, op.rotation.neighbours)
                self._each_row(op, code, x=op.x, angles=self._angles_of(op.rotation))
            case ops.Attention():
                self._attention(op)
            case ops.Activation():
                code = self._code(rows.activation, width, op.kind, op.times is not None)
                self._each_row(op, code, x=op.x, times=op.times)
            case ops.Add():
                self._each_row(op, self._code(rows.add, width), left=op.left, right=op.right)
            case ops.PickOutputs():
                self._each_row(op, self._code(rows.pick, width), x=op.x, rows=inputs.output_rows)

    def _linear(self, op: ops.Linear) -> None:
        matrix = self._matrices[op.weight]
        share = max(1, _SHARE_BYTES[type(matrix.layout)] // matrix.panel_bytes)
        self._call(
            self._code(product, matrix.layout),
            Work(self.inputs.any[op.out.rows], matrix.panels, share),
            self.buffers[op.out],
            weights=matrix.address,
            tiles=self._tiles_of(op.x, matrix),
            count=self.inputs.counts[op.out.rows].memory,
            bias=_vector(op.bias) if op.bias else None,
            residual=op.residual,
            gain=op.gain,
            blocks=matrix.blocks,
            panels=matrix.panels,
            stride=row_stride(op.out.width),
        )

    def _tiles_of(self, x: Tensor, matrix: Matrix) -> Memory:
        """Products that read one tensor in one layout share its tiles."""
        layout, strips = shape = matrix.layout.activations, matrix.strips
        if shape not in self._tiles:
            tokens = round_up(self._limits.step_tokens, self._isa.tile)
            self._tiles[shape] = Memory(tokens * strips * layout.size)
        tiles = self._tiles[shape]
        if self._tiled.get(tiles) is not x:
            self._tiled[tiles] = x
            work = Work(self.inputs.counts[x.rows])
            code = self._code(quantize, layout)
            self._call(code, work, tiles, x=x, strips=strips, stride=row_stride(x.width))
        return tiles

    def _angles_of(self, rotation: Rotation) -> Memory:
        if rotation not in self._angles:
            pairs = len(rotation.frequencies)
            self._angles[rotation] = self._rows(2 * pairs, Rows.TOKENS)
            self._call(
                self._code(rows.angles, pairs),
                Work(self.inputs.counts[Rows.TOKENS]),
                self._angles[rotation],
                positions=self.inputs.positions,
                frequencies=padded_vector(np.array(rotation.frequencies, np.float32)),
                gain=rotation.gain,
            )
        return self._angles[rotation]

    def _attention(self, op: ops.Attention) -> None:
        heads, retention = _heads(op), op.cache.retention
        group = self.inputs.groups[self._graph.group_of(op.cache)]
        paging: dict[str, Argument] = {
            "spans": self.inputs.spans,
            "span_count": self.inputs.span_count.memory,
            "table_starts": group.table_starts,
            "tables": group.tables,
            "cache_offset": self._layout.offsets[op.cache],
            "page_stride": group.stride,
        }
        work = Work(self.inputs.span_count, heads.count)
        code = self._code(remember, heads)
        self._call(code, work, group.memory, keys=op.keys, values=op.values, **paging)
        out = self.buffers[op.out]
        splitting = {"partials": self._partials[heads], "splits": self.inputs.splits.memory}
        self._call(
            self._code(attention.attend, heads),
            Work(self.inputs.attended_spans, heads.count),
            out,
            queries=op.queries,
            pages=group.memory,
            window=retention.tokens if isinstance(retention, SlidingWindow) else _UNBOUNDED,
            ahead=0 if op.causal else _UNBOUNDED,
            scale=op.scale,
            **paging,
            **splitting,
        )
        work = Work(self.inputs.merged_tokens, heads.count * heads.sharing)
        self._call(self._code(attention.merge, heads), work, out, **splitting)

    def _each_row(self, op: Op, code: Code, /, **arguments: Argument | Tensor) -> None:
        self._call(code, Work(self.inputs.counts[op.out.rows]), self.buffers[op.out], **arguments)

    def _call(self, code: Code, work: Work, out: Memory, /, **arguments: Argument | Tensor) -> None:
        bound = {n: self.buffers[a] if isinstance(a, Tensor) else a for n, a in arguments.items()}
        self._calls.append(Call(code, work, out, bound))

    def _code(self, kernel: Callable[..., Kernel], *details: object) -> Code:
        return compiled(kernel, self._isa, *details)

    def _rows(self, width: int, kind: Rows) -> Memory:
        return Memory(row_capacity(kind, self._limits) * row_stride(width))


def _heads(op: ops.Attention) -> Heads:
    cache = op.cache
    return Heads(cache.heads, cache.head_size, op.queries.width // op.keys.width, cache.format)


def _vector(weight: Weight) -> Memory:
    memory = padded_vector(weight.floats())
    weight.release(range(weight.rows))
    return memory

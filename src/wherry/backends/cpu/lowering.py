"""Turns a graph's ops into kernel calls on fixed buffers."""

from collections.abc import Callable, Sequence

import numpy as np

from wherry.backends.cpu.inputs import SPLIT_TOKENS, Integers, StepInputs
from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.jit import Code, compiled
from wherry.backends.cpu.kernels import attention, experts, recurrence, rows
from wherry.backends.cpu.kernels.embed import embed
from wherry.backends.cpu.kernels.pages import SEGMENT, Heads, remember
from wherry.backends.cpu.kernels.product import experts_product, product
from wherry.backends.cpu.kernels.quantize import quantize
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.lang import Kernel
from wherry.backends.cpu.panels import Activations, FloatPanel, IntegerPanel
from wherry.backends.cpu.system import Memory
from wherry.backends.cpu.tape import Argument, Call, Count, Tape, Work
from wherry.backends.cpu.weights import Matrix, padded_vector
from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.memory import share_buffers
from wherry.graph.ops import Op, Rotation, Routing, Rows, State, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.step import Limits
from wherry.units import ceil_div
from wherry.weights.tensor import Bytes, Weight

# The most weights that a thread takes at once. Floats are read again for each tile of tokens, so
# they must stay in its second-level cache. Integers are read once, and long streams are faster.
_SHARE_BYTES = {FloatPanel: 256 << 10, IntegerPanel: 4 << 20}


class _Picks:
    """What `experts.py` works out for a layer."""

    def __init__(self, routing: Routing, capacity: int) -> None:
        self.records = Memory(capacity * experts.PICK_BYTES)
        self.tokens, self.tile_rows = Integers(capacity), Integers(capacity)
        self.groups = Memory(8 + routing.experts * experts.GROUP_BYTES)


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
        self._angles: dict[tuple[Rotation, Rows], Memory] = {}
        # For each shape of tiles, their buffer and the tensor that it holds at present.
        self._tiles: dict[tuple[Activations, int, Routing | None], Memory] = {}
        self._tiled: dict[Memory, Tensor] = {}
        self._picks = {
            routing: _Picks(routing, graph.capacity(Rows.PICKS, limits))
            for routing in {op.routing for op in own if isinstance(op, ops.Spread)}
        }
        # By its place on the tape, the op whose main work a call does.
        self.main_ops: dict[Stage, dict[int, list[Op]]] = {}
        self.tapes = {stage: self._tape(stage) for stage in stages}

    def _tape(self, stage: Stage) -> Tape:
        self._calls = []
        self.main_ops[stage] = {}
        for op in stage.ops:
            self._lower(op)
            # Attention ends with merging, and any other op with its main work.
            self.main_ops[stage][len(self._calls) - 1 - isinstance(op, ops.Attention)] = [op]
        return Tape(self._calls)

    def _lower(self, op: Op) -> None:
        inputs, width = self.inputs, op.out.width
        match op:
            case ops.Embed():
                self._tables.append(op.table.raw())
                own = inputs.queries[Rows.TOKENS]
                self._each_row(
                    op,
                    self._code(embed, op.table.format, width),
                    table=self._tables[-1].ctypes.data,
                    ids={"token": inputs.ids, "position": own.positions}.get(op.by, own.segments),
                    is_given=inputs.is_given if op is self._graph.ops[0] else inputs.zeros,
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
                self._each_row(op, code, x=op.x, angles=self._angles_of(op.rotation, op.out.rows))
            case ops.Attention():
                self._attention(op)
            case ops.Convolve():
                code = self._code(recurrence.convolve, width, op.taps.columns)
                taps = padded_vector(op.taps.floats().T.ravel())
                self._recur(
                    op, op.state, code, ceil_div(width, recurrence.CHANNELS), x=op.x, taps=taps
                )
            case ops.DeltaRule():
                code = self._code(recurrence.delta_rule, op.alpha.width, op.key_heads, op.size)
                vectors = {"rates": _vector(op.rates), "biases": _vector(op.biases)}
                self._recur(
                    op,
                    op.state,
                    code,
                    op.alpha.width,
                    x=op.x,
                    alpha=op.alpha,
                    beta=op.beta,
                    **vectors,
                )
            case ops.Spread():
                self._spread(op)
            case ops.Gather():
                code = self._code(experts.gather, width, op.routing.used)
                self._each_row(op, code, x=op.x, picks=self._picks[op.routing].records)
            case ops.Activation():
                shape = op.times is not None, op.x.width < width
                code = self._code(rows.activation, width, op.kind, *shape)
                factors = {"before": float(op.before), "after": float(op.after)}
                self._each_row(op, code, x=op.x, times=op.times, **factors)
            case ops.Columns():
                code = self._code(rows.columns, width, op.x.width)
                self._each_row(op, code, x=op.x, start=op.start)
            case ops.Add():
                self._each_row(op, self._code(rows.add, width), left=op.left, right=op.right)
            case ops.PickOutputs():
                self._each_row(op, self._code(rows.pick, width), x=op.x, rows=inputs.output_rows)

    def _linear(self, op: ops.Linear) -> None:
        matrix = self._matrices[op.weight]
        share = max(1, _SHARE_BYTES[type(matrix.layout)] // matrix.panel_bytes)
        arguments: dict[str, Argument | Tensor] = {
            "weights": matrix.address,
            "tiles": self._tiles_of(op, matrix),
            "bias": _vector(op.bias) if op.bias else None,
            "residual": op.residual,
            "blocks": matrix.blocks,
            "panels": matrix.panels,
            "stride": row_stride(op.out.width),
        }
        if routing := op.routing:
            each, kernel = matrix.panels // routing.experts, experts_product
            work = Work(self.inputs.experts_in_use[routing.experts], each, share)
            gains = op.gains.floats() if op.gains else np.ones(routing.experts, np.float32)
            arguments |= {"groups": self._picks[routing].groups, "gains": padded_vector(gains)}
            arguments["expert_panels"] = each
        else:
            work, kernel = Work(self.inputs.any[op.out.rows], matrix.panels, share), product
            arguments |= {"count": self.inputs.counts[op.out.rows].memory, "gain": float(op.gain)}
        self._call(self._code(kernel, matrix.layout), work, self.buffers[op.out], **arguments)

    def _tiles_of(self, op: ops.Linear, matrix: Matrix) -> Memory:
        """Products that read one tensor in one layout share its tiles."""
        layout, strips, routing = shape = matrix.layout.activations, matrix.strips, op.routing
        if shape not in self._tiles:
            count = self._graph.capacity(Rows.PICKS if routing else Rows.TOKENS, self._limits)
            count += self._isa.tile * (routing.experts if routing else 1)
            self._tiles[shape] = Memory(count * strips * layout.size)
        tiles, x = self._tiles[shape], op.x
        if self._tiled.get(tiles) is not x:
            self._tiled[tiles] = x
            self._call(
                self._code(quantize, layout),
                Work(self.inputs.counts[x.rows]),
                tiles,
                x=x,
                places=self._picks[routing].tile_rows if routing else None,
                strips=strips,
                stride=row_stride(x.width),
            )
        return tiles

    def _spread(self, op: ops.Spread) -> None:
        routing, picks, counts = op.routing, self._picks[op.routing], self.inputs.counts
        code = self._code(experts.route, routing.experts, routing.used, routing.normalizes)
        self._call(code, Work(counts[Rows.TOKENS]), picks.records, scores=op.scores)
        self._call(
            self._code(experts.sort_picks, routing.experts, routing.used),
            Work(Count(1)),
            picks.tokens,
            picks=picks.records,
            count=counts[Rows.PICKS].memory,
            groups=picks.groups,
            tile_rows=picks.tile_rows,
        )
        # It waits for the sorting, and whatever reads the other results waits for it.
        self._each_row(op, self._code(rows.pick, op.out.width), x=op.x, rows=picks.tokens)

    def _recur(
        self, op: Op, state: State, code: Code, each: int, /, **arguments: Argument | Tensor
    ) -> None:
        group = self.inputs.groups[self._graph.group_of(state)]
        arguments |= {"runs": group.runs, "pages": group.memory, "page_stride": group.stride}
        work, offset = Work(self.inputs.chunk_count, each), self._layout.offsets[state]
        self._call(code, work, self.buffers[op.out], cache_offset=offset, **arguments)

    def _angles_of(self, rotation: Rotation, kind: Rows) -> Memory:
        if (rotation, kind) not in self._angles:
            pairs = len(rotation.frequencies)
            self._angles[rotation, kind] = self._rows(2 * pairs, kind)
            self._call(
                self._code(rows.angles, pairs),
                Work(self.inputs.counts[kind]),
                self._angles[rotation, kind],
                positions=self.inputs.queries[kind].positions,
                segments=self.inputs.queries[kind].segments,
                frequencies=padded_vector(np.array(rotation.by_segment, np.float32).ravel()),
                gains=padded_vector(np.array(rotation.gains, np.float32)),
                gain_span=rotation.gain_span,
            )
        return self._angles[rotation, kind]

    def _attention(self, op: ops.Attention) -> None:
        heads, number = _heads(op), self._graph.group_of(op.cache)
        group, queries = self.inputs.groups[number], self.inputs.queries[op.out.rows]
        paging: dict[str, Argument] = {
            "spans": queries.spans,
            "span_count": queries.span_count.memory,
            "table_starts": queries.table_starts[number],
            "tables": group.tables,
            "cache_offset": self._layout.offsets[op.cache],
            "page_stride": group.stride,
        }
        if op.keys:
            work, code = Work(queries.span_count, heads.count), self._code(remember, heads)
            self._call(code, work, group.memory, keys=op.keys, values=op.values, **paging)
        out = self.buffers[op.out]
        splitting = {
            "partials": self._partials[heads],
            "splits": queries.splits.memory,
            "sinks": _vector(op.sinks) if op.sinks else None,
        }
        self._call(
            self._code(attention.attend, heads),
            Work(queries.attended_spans, heads.count),
            out,
            queries=op.queries,
            pages=group.memory,
            window=op.window,
            ahead=op.ahead,
            scale=float(op.scale),
            **paging,
            **splitting,
        )
        work = Work(queries.merged_tokens, heads.count * heads.sharing)
        self._call(self._code(attention.merge, heads), work, out, **splitting)

    def _each_row(self, op: Op, code: Code, /, **arguments: Argument | Tensor) -> None:
        self._call(code, Work(self.inputs.counts[op.out.rows]), self.buffers[op.out], **arguments)

    def _call(self, code: Code, work: Work, out: Memory, /, **arguments: Argument | Tensor) -> None:
        bound = {n: self.buffers[a] if isinstance(a, Tensor) else a for n, a in arguments.items()}
        self._calls.append(Call(code, work, out, bound))

    def _code(self, kernel: Callable[..., Kernel], *details: object) -> Code:
        return compiled(kernel, self._isa, *details)

    def _rows(self, width: int, kind: Rows) -> Memory:
        return Memory(self._graph.capacity(kind, self._limits) * row_stride(width))


def _heads(op: ops.Attention) -> Heads:
    cache = op.cache
    return Heads(cache.heads, cache.head_size, op.sharing, cache.format)


def _vector(weight: Weight) -> Memory:
    memory = padded_vector(weight.floats().ravel())
    weight.release(range(weight.rows))
    return memory

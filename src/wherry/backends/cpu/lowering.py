"""Turns a graph's ops into kernel calls on fixed buffers."""

from collections.abc import Sequence

import numpy as np

from wherry.backends.cpu.commands import Argument, Call, CommandList, Count, Work
from wherry.backends.cpu.inputs import SPLIT_TOKENS, Integers, StepInputs
from wherry.backends.cpu.jit import Code
from wherry.backends.cpu.kernels import attention, experts, recurrence, rows
from wherry.backends.cpu.kernels.embed import embed
from wherry.backends.cpu.kernels.matmul import experts_matmul, heads_matmul, matmul
from wherry.backends.cpu.kernels.pages import SEGMENT, Heads, store_kv
from wherry.backends.cpu.kernels.quantize import quantize
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.panels import Activations
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.weights import Matrix, padded_vector
from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.memory import share_buffers
from wherry.graph.ops import Op, RopeConfig, Routing, Rows, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.protocol.step import Capacity
from wherry.system.native import Memory
from wherry.units import ceil_div
from wherry.weights.tensor import Bytes, Weight


class _Assignments:
    """The buffers in which `experts.py` assigns a layer's tokens to experts."""

    def __init__(self, routing: Routing, capacity: int) -> None:
        self.records = Memory(capacity * experts.ASSIGNMENT_BYTES)
        self.tokens, self.tile_rows = Integers(capacity), Integers(capacity)
        self.groups = Memory(8 + routing.experts * experts.GROUP_BYTES)


class Lowering:
    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        capacity: Capacity,
        matrices: dict[Weight, Matrix],
        pool: ThreadPool,
        tuning: Memory,
    ) -> None:
        self._tuning = tuning
        self._graph, self._capacity, self._matrices = graph, capacity, matrices
        self._code, self._isa = pool.compiler.compiled, pool.compiler.isa
        own = [op for stage in stages for op in stage.ops]
        self._layout = page_layout(graph, own)
        shapes = {_heads(op) for op in own if isinstance(op, ops.Attention)}
        span_tokens = min((heads.span_tokens for heads in shapes), default=1)
        fewest_heads = min((heads.count for heads in shapes), default=1)
        self.inputs = StepInputs(
            graph,
            self._layout,
            capacity,
            span_tokens,
            ceil_div(2 * max(pool.sizes) - 1, fewest_heads),
        )
        partials = SPLIT_TOKENS * ceil_div(capacity.context, SEGMENT)
        self._partials = {
            h: Memory(partials * h.count * h.gqa_ratio * attention.partial_bytes(h)) for h in shapes
        }
        owners = share_buffers(graph)
        memory = {owner: self._rows(owner.width, owner.rows) for owner in set(owners.values())}
        self.buffers = {tensor: memory[owner] for tensor, owner in owners.items()}
        self._calls: list[Call] = []
        # The command list holds only their addresses.
        self._tables: list[Bytes] = []
        self._rope_tables: dict[tuple[RopeConfig, Rows], Memory] = {}
        # For each shape of tiles, their buffer and the tensor that it holds at present.
        self._tiles: dict[tuple[Activations, int, Routing | None], Memory] = {}
        self._tiled: dict[Memory, Tensor] = {}
        self._assignments = {
            routing: _Assignments(routing, graph.max_rows(Rows.EXPERT_TOKENS, capacity))
            for routing in {op.routing for op in own if isinstance(op, ops.MoeDispatch)}
        }
        # By its place on the command list, the op whose main work a call does.
        self.main_ops: dict[Stage, dict[int, list[Op]]] = {}
        self.commands = {stage: self._commands(stage) for stage in stages}

    def _commands(self, stage: Stage) -> CommandList:
        self._calls = []
        self.main_ops[stage] = {}
        for op in stage.ops:
            self._lower(op)
            # Attention ends with merging, and any other op with its main work.
            self.main_ops[stage][len(self._calls) - 1 - isinstance(op, ops.Attention)] = [op]
        return CommandList(self._calls)

    def _lower(self, op: Op) -> None:
        inputs, width = self.inputs, op.out.width
        match op:
            case ops.Embed():
                self._tables.append(op.table.raw())
                own = inputs.queries[Rows.TOKENS]
                self._each_row(
                    op,
                    self._code(embed, op.table.format, width, op.scale != 1),
                    table=self._tables[-1].ctypes.data,
                    ids={"token": inputs.ids, "position": own.positions}.get(
                        op.by, inputs.token_types
                    ),
                    has_embedding=inputs.has_embedding if op.out in inputs.given else inputs.zeros,
                    given=inputs.given.get(op.out),
                    scale=float(op.scale),
                )
            case ops.Norm():
                kind = op.bias is not None, op.weight.rows == 1
                code = self._code(rows.norm, width, op.weight.columns, *kind)
                weight, bias = _vector(op.weight), _vector(op.bias) if op.bias else None
                self._each_row(op, code, x=op.x, weight=weight, bias=bias, epsilon=op.epsilon)
            case ops.Linear():
                self._linear(op)
            case ops.Rope():
                pairs = len(op.rope_config.frequencies)
                code = self._code(rows.rope, width, op.head_size, pairs, op.rope_config.interleaved)
                self._each_row(
                    op, code, x=op.x, table=self._rope_table(op.rope_config, op.out.rows)
                )
            case ops.Attention():
                self._attention(op)
            case ops.CausalConv1d() | ops.GatedDeltaNet() | ops.Mamba2():
                self._recurrent(op)
            case ops.MoeDispatch():
                self._moe_dispatch(op)
            case ops.MoeCombine():
                code = self._code(experts.moe_combine, width, op.routing.used)
                self._each_row(op, code, x=op.x, assignments=self._assignments[op.routing].records)
            case ops.Activation():
                shape = op.times is not None, op.x.width < width
                code = self._code(rows.activation, width, op.kind, *shape)
                factors = {"before": float(op.before), "after": float(op.after)}
                self._each_row(op, code, x=op.x, times=op.times, **factors)
            case ops.Clamp():
                bounds = {"low": float(op.low), "high": float(op.high)}
                self._each_row(op, self._code(rows.clamp, width), x=op.x, **bounds)
            case ops.Slice():
                code = self._code(rows.slice_columns, width, op.x.width)
                self._each_row(op, code, x=op.x, start=op.start)
            case ops.JoinHeads():
                sizes = (side.width // op.heads for side in (op.left, op.right))
                code = self._code(rows.join_heads, op.heads, *sizes)
                self._each_row(op, code, left=op.left, right=op.right)
            case ops.Add():
                self._each_row(op, self._code(rows.add, width), left=op.left, right=op.right)
            case ops.SelectRows():
                self._each_row(
                    op, self._code(rows.select_rows, width), x=op.x, rows=inputs.output_rows
                )
            case _:
                raise ops.unknown_op(op, "cpu")

    def _linear(self, op: ops.Linear) -> None:
        matrix = self._matrices[op.weight]
        arguments: dict[str, Argument | Tensor] = {
            **matrix.arguments,
            "tiles": self._tiles_of(op, matrix),
            "bias": _vector(op.bias) if op.bias else None,
            "residual": op.residual,
            "count": self.inputs.counts[op.out.rows].memory,
            "scale": float(op.scale),
            "tuning": self._tuning,
            "stride": row_stride(op.out.width),
        }
        if routing := op.routing:
            each, code = matrix.panels // routing.experts, self._code(experts_matmul, matrix.layout)
            work = matrix.work(self.inputs.experts_in_use[routing.experts], each)
            scales = (
                op.expert_scales.floats()
                if op.expert_scales
                else np.ones(routing.experts, np.float32)
            )
            arguments |= {
                "groups": self._assignments[routing].groups,
                "expert_scales": padded_vector(scales),
            }
            arguments["expert_panels"] = each
        else:
            work = matrix.work(self.inputs.any[op.out.rows], matrix.panels)
            code = (
                self._code(heads_matmul, matrix.layout, op.heads)
                if op.heads > 1
                else self._code(matmul, matrix.layout)
            )
        self._call(code, work, self.buffers[op.out], **arguments)

    def _tiles_of(self, op: ops.Linear, matrix: Matrix) -> Memory:
        """Matmuls that read one tensor in one layout share its tiles."""
        shape = matrix.layout.activations, matrix.strips * op.heads, op.routing
        layout, strips, routing = shape
        if shape not in self._tiles:
            count = self._graph.max_rows(
                Rows.EXPERT_TOKENS if routing else Rows.TOKENS, self._capacity
            )
            count += self._isa.common_tile * (routing.experts if routing else 1)
            self._tiles[shape] = Memory(count * strips * layout.size)
        tiles, x = self._tiles[shape], op.x
        if self._tiled.get(tiles) is not x:
            self._tiled[tiles] = x
            # With the same items as the call that wrote the tensor, the two can be fused.
            last, work = self._calls[-1:], self._row_work(x, in_pieces=True)
            if last and last[0].out is self.buffers[x] and last[0].work.is_local:
                work = last[0].work
            self._call(
                self._code(quantize, layout),
                work,
                tiles,
                x=x,
                places=self._assignments[routing].tile_rows if routing else None,
                strips=strips,
                pieces=work.each,
                stride=row_stride(x.width),
            )
        return tiles

    def _moe_dispatch(self, op: ops.MoeDispatch) -> None:
        routing, assignments, counts = op.routing, self._assignments[op.routing], self.inputs.counts
        code, bias = self._code(experts.route, routing), _vector(op.bias) if op.bias else None
        self._call(
            code, Work(counts[Rows.TOKENS]), assignments.records, scores=op.scores, bias=bias
        )
        self._call(
            self._code(experts.sort_by_expert, routing.experts, routing.used),
            Work(Count(1)),
            assignments.tokens,
            assignments=assignments.records,
            count=counts[Rows.EXPERT_TOKENS].memory,
            groups=assignments.groups,
            tile_rows=assignments.tile_rows,
        )
        # It waits for the sorting, and whatever reads the other results waits for it.
        self._each_row(
            op, self._code(rows.select_rows, op.out.width), x=op.x, rows=assignments.tokens
        )

    def _recurrent(self, op: ops.RecurrentOp) -> None:
        width, state = op.out.width, op.state
        arguments: dict[str, Argument | Tensor] = {"x": op.x}
        if isinstance(op, ops.CausalConv1d):
            code = self._code(recurrence.causal_conv1d, width, op.taps.columns, op.has_silu)
            bias = op.bias.floats() if op.bias else np.zeros(width, np.float32)
            each = ceil_div(width, recurrence.CHANNELS)
            arguments["taps"] = padded_vector(np.append(op.taps.floats().T, bias))
        else:
            each = op.rates.columns
            arguments |= {"rates": _vector(op.rates), "biases": _vector(op.biases)}
            if isinstance(op, ops.Mamba2):
                code = self._code(recurrence.mamba2, each, width // each, op.groups, op.state_size)
                arguments |= {"steps": op.steps, "gate": op.gate, "skips": _vector(op.skips)}
            else:
                sizes = each, op.key_heads, op.size, op.repeats
                code = self._code(recurrence.gated_delta_net, *sizes)
                arguments |= {"alpha": op.alpha, "beta": op.beta}
        group = self.inputs.groups[self._graph.group_of(state)]
        arguments |= {"runs": group.runs, "pages": group.memory, "page_stride": group.stride}
        work, offset = Work(self.inputs.chunk_count, each), self._layout.offsets[state]
        self._call(code, work, self.buffers[op.out], cache_offset=offset, **arguments)

    def _rope_table(self, rope_config: RopeConfig, kind: Rows) -> Memory:
        if (rope_config, kind) not in self._rope_tables:
            pairs = len(rope_config.frequencies)
            self._rope_tables[rope_config, kind] = self._rows(2 * pairs, kind)
            self._call(
                self._code(rows.rope_table, pairs, rope_config.by_axis.shape[1]),
                Work(self.inputs.counts[kind]),
                self._rope_tables[rope_config, kind],
                positions=self.inputs.queries[kind].positions,
                long_rope=self.inputs.queries[kind].long_rope,
                frequencies=padded_vector(rope_config.by_axis.ravel()),
                axis_bytes=4 * self.inputs.queries[kind].capacity,
                scales=padded_vector(np.array(rope_config.scales, np.float32)),
                scale_span=rope_config.scale_span,
            )
        return self._rope_tables[rope_config, kind]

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
            work, code = Work(queries.span_count, heads.count), self._code(store_kv, heads)
            self._call(code, work, group.memory, keys=op.keys, values=op.values, **paging)
        out = self.buffers[op.out]
        splitting = {
            "partials": self._partials[heads],
            "splits": queries.splits.memory,
            "sinks": _vector(op.sinks) if op.sinks else None,
        }
        bias = op.position_bias
        self._call(
            self._code(attention.paged_attention, heads, op.cap, bias.columns if bias else 0),
            Work(queries.attended_spans, heads.count),
            out,
            queries=op.queries,
            pages=group.memory,
            window=op.window,
            ahead=op.ahead,
            sees_block=int(op.blocks is not ops.Blocks.IGNORED),
            is_alone=int(op.blocks is ops.Blocks.ALONE),
            scale=float(op.scale),
            position_bias=padded_vector(np.pad(bias.floats().ravel(), (0, SEGMENT)))
            if bias
            else None,
            **paging,
            **splitting,
        )
        work = Work(queries.merged_tokens, heads.count * heads.gqa_ratio)
        self._call(self._code(attention.merge_splits, heads), work, out, **splitting)

    def _each_row(self, op: Op, code: Code, /, **arguments: Argument | Tensor) -> None:
        work = self._row_work(op.out, in_pieces=isinstance(op, ops.Activation))
        if isinstance(op, ops.SelectRows | ops.MoeDispatch | ops.MoeCombine):
            work = Work(work.count)
        self._call(code, work, self.buffers[op.out], **arguments)

    def _row_work(self, x: Tensor, in_pieces: bool) -> Work:
        pieces = ceil_div(x.width, rows.PIECE) if in_pieces else 1
        # Two threads that wrote one tile's records would contend for its cache lines.
        least = self._isa.tile if pieces == 1 else 1
        return Work(self.inputs.counts[x.rows], pieces, least, is_local=True)

    def _call(self, code: Code, work: Work, out: Memory, /, **arguments: Argument | Tensor) -> None:
        bound = {n: self.buffers[a] if isinstance(a, Tensor) else a for n, a in arguments.items()}
        self._calls.append(Call(code, work, out, bound))

    def _rows(self, width: int, kind: Rows) -> Memory:
        return Memory(self._graph.max_rows(kind, self._capacity) * row_stride(width))


def _heads(op: ops.Attention) -> Heads:
    cache = op.cache
    return Heads(cache.heads, cache.head_size, op.gqa_ratio, cache.format, cache.latent)


def _vector(weight: Weight) -> Memory:
    memory = padded_vector(weight.floats().ravel())
    weight.release(range(weight.rows))
    return memory

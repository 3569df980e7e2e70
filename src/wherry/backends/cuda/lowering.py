"""Turns fused ops into launches on fixed buffers. Only their grids and tiles vary by step."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.arena import Arena
from wherry.backends.cuda.attending import AttentionLowering, span_tokens
from wherry.backends.cuda.buffers import Buffer, Buffers
from wherry.backends.cuda.device import Device, Launch
from wherry.backends.cuda.fusion import Attending, Fused, Product, fuse
from wherry.backends.cuda.inputs import Shape, StepInputs
from wherry.backends.cuda.kernels import rows as row_kernels
from wherry.backends.cuda.kernels.product import look_up, product
from wherry.backends.cuda.kernels.values import ACTIVATIONS
from wherry.backends.cuda.packing import SLAB
from wherry.backends.cuda.weights import Matrix, Uploader, row_places
from wherry.graph import ops
from wherry.graph.ops import Graph, Rotation, Rows, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.step import Limits
from wherry.units import ceil_div, power_of_two

_Launcher = Callable[[Shape], Iterator[Launch]]
_COMBINED_COLUMNS = 1024


class Lowering:
    def __init__(
        self, graph: Graph, stages: Sequence[Stage], limits: Limits, device: Device
    ) -> None:
        self._card, self._place, self._capacity = device.card, device.place, limits.step_tokens
        own = [op for stage in stages for op in stage.ops]
        fused, layout = {stage: fuse(stage) for stage in stages}, page_layout(graph, own)
        self.inputs = StepInputs(
            limits, len(graph.cache_groups), span_tokens(self._card, own), device
        )
        self.buffers = Buffers(fused, limits, self._place)
        self.given = torch.empty((self._capacity, graph.ops[0].out.width), device=self._place)
        self._in_order = torch.arange(self._capacity, dtype=torch.int32, device=self._place)
        self.arena = Arena(graph.cache_groups, layout.sizes, limits, self._place)
        self._attention = AttentionLowering(graph, layout, limits, device, self.inputs, self.arena)
        self._angles: dict[Rotation, Buffer] = {}
        self._uploader = Uploader(device)
        self._launchers = {stage: list(self._stage(stage, fused[stage])) for stage in stages}
        # It holds pinned memory.
        del self._uploader

    def launches(self, stage: Stage, shape: Shape) -> list[Launch]:
        return [launch for launcher in self._launchers[stage] for launch in launcher(shape)]

    def close(self) -> None:
        """The launchers refer back to this, which would keep its memory until a collection."""
        self._launchers.clear()

    def _stage(self, stage: Stage, fused: list[Fused]) -> Iterator[_Launcher]:
        for tensor in stage.imports:
            yield from self._copy(tensor)
        for op in fused:
            yield from self._lower(op)
            yield from self._copy(op.out)

    def _copy(self, tensor: Tensor) -> Iterator[_Launcher]:
        if copy := self.buffers.copy(tensor):
            yield self._combine(tensor, self.buffers.written(tensor), out=copy)

    def _lower(self, op: Fused) -> Iterator[_Launcher]:
        buffers = self.buffers
        match op:
            case Product():
                yield self._product(op)
            case Attending():
                yield from self._attend(op)
            case ops.Embed():
                yield self._embed(op)
            case ops.Norm():
                yield self._norm(op)
            case ops.Activation():
                other = {"other": buffers.wide(op.times), "HOW": "times"} if op.times else {}
                activation = ACTIVATIONS.index(op.kind)
                yield self._combine(op.out, buffers.wide(op.x), activation=activation, **other)
            case ops.Add():
                right = buffers.wide(op.right)
                yield self._combine(op.out, buffers.wide(op.left), other=right, HOW="plus")
            case ops.PickOutputs():
                is_narrow = buffers.written(op.out)[0].dtype == torch.float16
                x = buffers.narrow(op.x) if is_narrow else buffers.wide(op.x)
                yield self._combine(op.out, x, sources=self.inputs["outputs"])

    def _product(self, op: Product) -> _Launcher:
        weights, first = tuple(part.weight for part in op.parts), op.parts[0]
        matrix = self._uploader.matrix(weights, in_turns=bool(op.gating))
        scales, biases = matrix.row_scales.clone(), torch.zeros_like(matrix.row_scales)
        for part, own in zip(op.parts, row_places(weights, bool(op.gating)), strict=True):
            scales[own] *= part.gain
            if part.bias:
                biases[own] = self._uploader.vector(part.bias)
        x, out = self.buffers.narrow(first.x), self.buffers.written(op.out)
        # The kernel leaves unused ones alone, but they must be of the usual types to share it.
        unused = scales, SLAB
        arguments = {
            "out": unused if op.gating else out,
            "gated": out if op.gating else x,
            "x": x,
            "residual": self.buffers.wide(first.residual) if first.residual else unused,
            "matrix": matrix.arrays,
            "row_scales": scales,
            "biases": biases,
            "count": self.inputs[op.out.rows],
            "has_residual": int(first.residual is not None),
            "gating": ACTIVATIONS.index(op.gating),
        }
        return partial(self._launch_product, matrix, op.out.rows, arguments)

    def _launch_product(
        self, matrix: Matrix, kind: Rows, arguments: dict[str, object], shape: Shape
    ) -> Iterator[Launch]:
        if tokens := shape.count(kind):
            slabs = ceil_div(matrix.columns, SLAB)
            tile = tiles.product_tile(self._card, matrix.packing, matrix.rows, slabs, tokens)
            sizes = {"rows": matrix.rows, "slabs": slabs, "P": matrix.packing}
            tiling = {"ROWS": tile.rows, "TOKENS": tile.tokens, "SPLITS": tile.splits}
            pacing = {"STAGES": tile.stages, "num_warps": tile.warps}
            grid = ceil_div(tokens, tile.tokens), ceil_div(matrix.rows, tile.rows)
            yield Launch(product, grid, arguments | sizes | tiling | pacing)

    def _attend(self, op: Attending) -> Iterator[_Launcher]:
        rotation = op.queries.rope.rotation if op.queries.rope else None
        if rotation and rotation not in self._angles:
            yield self._work_out_angles(rotation)
        gains = [
            self._uploader.vector(p.norm.gain) if p.norm else None for p in (op.queries, op.keys)
        ]
        angles = self._angles[rotation] if rotation else None
        yield self._attention.lower(op, self.buffers, gains, angles)

    def _work_out_angles(self, rotation: Rotation) -> _Launcher:
        pairs = len(rotation.frequencies)
        out = torch.empty((self._capacity, 2 * pairs), device=self._place), 2 * pairs
        self._angles[rotation] = out
        return self._each_row(
            row_kernels.angles,
            Rows.TOKENS,
            out=out,
            positions=self.inputs["positions"],
            frequencies=torch.tensor(rotation.frequencies, device=self._place),
            pairs=pairs,
            gain=float(rotation.gain),
            COLUMNS=power_of_two(pairs),
        )

    def _embed(self, op: ops.Embed) -> _Launcher:
        matrix = self._uploader.matrix((op.table,))
        return self._each_row(
            look_up,
            Rows.TOKENS,
            ceil_div(matrix.columns, SLAB),
            out=self.buffers.written(op.out),
            matrix=matrix.arrays,
            row_scales=matrix.row_scales,
            ids=self.inputs["ids" if op.by == "token" else f"{op.by}s"],
            is_given=self.inputs["is_given"],
            given=(self.given, self.given.shape[1]),
            rows=matrix.rows,
            width=matrix.columns,
            takes_given=int(op.by == "token"),
            P=matrix.packing,
        )

    def _norm(self, op: ops.Norm) -> _Launcher:
        gain, size = self._uploader.vector(op.gain), op.gain.columns
        return self._each_row(
            row_kernels.norm,
            op.out.rows,
            op.out.width // size,
            out=self.buffers.written(op.out),
            x=self.buffers.wide(op.x),
            gain=gain,
            bias=self._uploader.vector(op.bias) if op.bias else gain,
            size=size,
            epsilon=float(op.epsilon),
            IS_CENTRED=op.bias is not None,
            COLUMNS=power_of_two(size),
        )

    def _combine(self, made: Tensor, x: Buffer, **given: object) -> _Launcher:
        usual = {"out": self.buffers.written(made), "other": x, "sources": self._in_order}
        arguments: dict[str, Any] = usual | {"activation": 0, "HOW": "alone"} | given
        return self._each_row(
            row_kernels.combine,
            made.rows,
            ceil_div(made.width, _COMBINED_COLUMNS),
            x=x,
            width=made.width,
            COLUMNS=_COMBINED_COLUMNS,
            **arguments,
        )

    def _each_row(self, kernel: object, kind: Rows, parts: int = 1, /, **given: Any) -> _Launcher:
        """For a kernel whose program has one of the `parts` of a few rows."""
        columns, count = given.get("COLUMNS", SLAB), self.inputs[kind]

        def launcher(shape: Shape) -> Iterator[Launch]:
            if rows := shape.count(kind):
                at_once = tiles.rows_at_once(self._card, columns, rows)
                tiling = {"TOKENS": at_once, "num_warps": tiles.warps_for(at_once * columns)}
                grid = ceil_div(rows, at_once), parts
                yield Launch(kernel, grid, given | tiling | {"count": count})

        return launcher

"""Joins ops into the larger ones that the kernels do in one launch."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.ops import ActivationKind, Op, Tensor
from wherry.graph.stages import Stage, is_experts
from wherry.weights.tensor import Weight


@dataclass(frozen=True, eq=False)
class Matmul:
    """Linear ops that read one tensor. Their rows lie end to end, or with `gating` in turns."""

    out: Tensor
    parts: tuple[ops.Linear, ...]
    gating: ActivationKind | None = None


class Projection(NamedTuple):
    """Queries, keys or values as a matmul left them, and what is still to be done to them."""

    tensor: Tensor
    column: int = 0
    norm: ops.Norm | None = None
    rope: ops.Rope | None = None


@dataclass(frozen=True)
class FusedAttention:
    out: Tensor
    op: ops.Attention
    queries: Projection
    keys: Projection | None = None
    values: Projection | None = None


Fused = (
    Matmul
    | FusedAttention
    | ops.RowOp
    | ops.CausalConv1d
    | ops.GatedDeltaNet
    | ops.MoeDispatch
    | ops.MoeCombine
)


def fuse(stage: Stage, norms_values: bool = False) -> list[Fused]:
    """With `norms_values`, the kernel that stores values can apply their norm, as it does keys'."""
    return list(_Fusion(stage, norms_values).result())


def left_to_the_cpu(graph: Graph) -> dict[Tensor, str]:
    """The ops that GPUs have no kernels for, by their results, each with what it is a part of."""
    has_groups = any(isinstance(op, ops.MoeDispatch) and op.routing.groups > 1 for op in graph.ops)
    found: dict[Tensor, str] = {}
    for op in graph.ops:
        match op:
            case ops.Mamba2() | ops.CausalConv1d(bias=Weight()):
                found[op.out] = "state spaces"
            case ops.Norm() if op.weight.rows > 1:
                found[op.out] = "state spaces"
            case ops.Attention(position_bias=Weight()):
                found[op.out] = "attention with position biases"
            case ops.Attention() if op.cache.latent:
                found[op.out] = "latent attention"
            case ops.Linear() if len(op.weight.shape) > 2 and not op.routing:
                found[op.out] = "latent attention"
            case ops.JoinHeads():
                found |= dict.fromkeys((op.out, op.left, op.right), "latent attention")
            case _ if has_groups and is_experts(op):
                found[op.out] = "experts in groups"
    return found


def ops_of(op: Fused) -> tuple[Op, ...]:
    """The ops whose main work a fused op does."""
    if isinstance(op, Matmul):
        return op.parts
    return (op.op if isinstance(op, FusedAttention) else op,)


class _Fusion:
    def __init__(self, stage: Stage, norms_values: bool) -> None:
        self._stage, self._norms_values = stage, norms_values
        self._makers = {op.out: op for op in stage.ops}
        self._readers: dict[Tensor, list[Op]] = defaultdict(list)
        for op in stage.ops:
            for tensor in op.parts(Tensor):
                self._readers[tensor].append(op)
        # By the tensor that an op makes: what is done in its place.
        self._replacements: dict[Tensor, list[Fused]] = {}

    def result(self) -> Iterator[Fused]:
        for op in self._stage.ops:
            if isinstance(op, ops.Attention):
                self._fuse_attention(op)
            elif isinstance(op, ops.Activation):
                self._fuse_gate(op)
        for op in self._stage.ops:
            if op.out in self._replacements:
                yield from self._replacements[op.out]
            elif isinstance(op, ops.Linear):
                yield Matmul(op.out, (op,))
            else:
                assert not isinstance(op, ops.Rope | ops.Attention), "rope serves attention alone"
                assert not isinstance(op, ops.JoinHeads | ops.Mamba2), "the CPU runs those"
                yield op

    def _fuse_attention(self, op: ops.Attention) -> None:
        projections = [self._projection(tensor, op) for tensor in (op.queries, op.keys) if tensor]
        if values := op.values:
            projections += [
                self._projection(values, op) if self._norms_values else Projection(values)
            ]
        stacks: dict[object, list[ops.Linear]] = defaultdict(list)
        for projection in projections:
            if linear := self._sole_linear(projection.tensor):
                stacks[linear.x, linear.weight.format].append(linear)
        places: dict[Tensor, tuple[Tensor, int]] = {}
        for parts in stacks.values():
            columns = list(accumulate((part.out.width for part in parts), initial=0))
            matmul = Matmul(Tensor(columns.pop(), op.out.rows), tuple(parts))
            self._replacements |= {part.out: [] for part in parts} | {parts[0].out: [matmul]}
            places |= {part.out: (matmul.out, at) for part, at in zip(parts, columns, strict=True)}
        placed = (Projection(*places.get(p.tensor, p[:2]), p.norm, p.rope) for p in projections)
        self._replacements[op.out] = [FusedAttention(op.out, op, *placed)]

    def _projection(self, tensor: Tensor, attention: ops.Attention) -> Projection:
        found = Projection(tensor)
        if isinstance(rope := self._sole_maker(tensor), ops.Rope):
            found, self._replacements[tensor] = Projection(rope.x, rope=rope), []
        norm = self._sole_maker(found.tensor)
        if (
            isinstance(norm, ops.Norm)
            and not norm.bias
            and norm.weight.columns == attention.cache.head_size
        ):
            found, self._replacements[norm.out] = found._replace(tensor=norm.x, norm=norm), []
        return found

    def _fuse_gate(self, op: ops.Activation) -> None:
        gate, up = self._sole_linear(op.x), op.times and self._sole_linear(op.times)
        is_plain = op.kind != "identity" and op.before == op.after == 1
        if is_plain and gate and up and _are_alike(gate, up):
            self._replacements |= {gate.out: [], up.out: []}
            self._replacements[op.out] = [Matmul(op.out, (gate, up), op.kind)]

    def _sole_linear(self, tensor: Tensor) -> ops.Linear | None:
        maker = self._sole_maker(tensor)
        return maker if isinstance(maker, ops.Linear) and not maker.residual else None

    def _sole_maker(self, tensor: Tensor) -> Op | None:
        """The op that makes a tensor, if only one op reads it."""
        is_private = len(self._readers[tensor]) == 1 and tensor not in self._stage.exports
        return self._makers.get(tensor) if is_private else None


def _are_alike(gate: ops.Linear, up: ops.Linear) -> bool:
    return (gate.x, gate.out.width, gate.weight.format) == (up.x, up.out.width, up.weight.format)

"""The fusion that this back end adds to that of all GPUs."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from wherry.backends.gpu import fusion
from wherry.backends.gpu.fusion import FusedAttention, Matmul
from wherry.graph import ops
from wherry.graph.ops import Op, Tensor
from wherry.graph.stages import Stage


@dataclass(frozen=True)
class SandwichNorm:
    """As in Gemma, `sum` is (first(x) + residual) * after, and the second norm reads that."""

    first: ops.Norm
    residual: Tensor
    after: float
    second: ops.Norm


@dataclass(frozen=True)
class NormedMatmul:
    """A matmul beside an RMS norm, which for a few tokens needs no dispatch of its own.

    The matmul before the norm applies its weight, and those after it divide their sums by the RMS.
    """

    matmul: Matmul
    # The norm of its input, and that of its result.
    before: ops.Norm | None = None
    after: ops.Norm | None = None


Fused = fusion.Fused | SandwichNorm | NormedMatmul


def fuse_stage(stage: Stage) -> list[Fused]:
    return _fold_norms(_join_sandwiches(stage), stage)


def _join_sandwiches(stage: Stage) -> list[Fused]:
    readers = Counter(tensor for op in stage.ops for tensor in op.parts(Tensor))
    readers.update(stage.exports)
    fused: list[Fused] = []
    for op in fusion.fuse(stage, norms_values=True):
        fused.append(op)
        match fused:
            case [*_, ops.Norm() as first, ops.Add() as add, ops.Norm() as second]:
                count, after, sum, inner = 3, 1.0, add.out, [first.out]
            case [
                *_,
                ops.Norm() as first,
                ops.Add() as add,
                ops.Activation(kind="identity", times=None) as scale,
                ops.Norm() as second,
            ] if scale.x is add.out:
                count, after, sum = 4, scale.before * scale.after, scale.out
                inner = [first.out, add.out]
            case _:
                continue
        is_private = all(readers[tensor] == 1 for tensor in inner)
        if (
            _is_plain(first)
            and _is_plain(second)
            and is_private
            and (add.right, second.x) == (first.out, sum)
        ):
            fused[-count:] = [SandwichNorm(first, add.left, after, second)]
    return fused


def _fold_norms(fused: list[Fused], stage: Stage) -> list[Fused]:
    readers: dict[Tensor, list[Fused]] = defaultdict(list)
    for op in fused:
        for tensor in reads_of(op):
            readers[tensor].append(op)
    result: list[Fused] = []
    folded: dict[Tensor, ops.Norm] = {}
    for op in fused:
        if isinstance(op, Matmul):
            before = folded.get(op.parts[0].x)
            result.append(NormedMatmul(op, before) if before else op)
        elif (
            isinstance(op, ops.Norm)
            and _is_plain(op)
            and isinstance(maker := result[-1] if result else None, Matmul)
            and maker.out is op.x
            and maker.parts[0].residual
            and op.out not in stage.exports
            and readers[op.out]
            and all(isinstance(m, Matmul) and not m.parts[0].residual for m in readers[op.out])
        ):
            result[-1], folded[op.out] = NormedMatmul(maker, after=op), op
        else:
            result.append(op)
    return result


def _is_plain(norm: ops.Norm) -> bool:
    return norm.weight.columns == norm.out.width and not norm.bias


def reads_of(op: Fused) -> list[Tensor]:
    match op:
        case SandwichNorm():
            return [op.first.x, op.residual]
        case NormedMatmul():
            return [*reads_of(op.matmul), *([op.before.x] if op.before else [])]
        case Matmul():
            return list(op.parts[0].parts(Tensor))
        case FusedAttention():
            return [part.tensor for part in (op.queries, op.keys, op.values) if part]
    return list(op.parts(Tensor))


def writes_of(op: Fused) -> list[Tensor]:
    if isinstance(op, NormedMatmul):
        return [op.matmul.out, *([op.after.out] if op.after else [])]
    return [op.second.x, op.second.out] if isinstance(op, SandwichNorm) else [op.out]


def ops_of(op: Fused) -> tuple[Op, ...]:
    if isinstance(op, SandwichNorm):
        return op.first, op.second
    return fusion.ops_of(op.matmul if isinstance(op, NormedMatmul) else op)

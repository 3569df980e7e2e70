"""The fusion that this back end adds to that of all GPUs."""

from collections import Counter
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


Fused = fusion.Fused | SandwichNorm


def fuse_stage(stage: Stage) -> list[Fused]:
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
        is_plain = all(n.weight.columns == sum.width and not n.bias for n in (first, second))
        is_private = all(readers[tensor] == 1 for tensor in inner)
        if is_plain and is_private and (add.right, second.x) == (first.out, sum):
            fused[-count:] = [SandwichNorm(first, add.left, after, second)]
    return fused


def reads_of(op: Fused) -> list[Tensor]:
    match op:
        case SandwichNorm():
            return [op.first.x, op.residual]
        case Matmul():
            return list(op.parts[0].parts(Tensor))
        case FusedAttention():
            return [part.tensor for part in (op.queries, op.keys, op.values) if part]
    return list(op.parts(Tensor))


def writes_of(op: Fused) -> list[Tensor]:
    return [op.second.x, op.second.out] if isinstance(op, SandwichNorm) else [op.out]


def ops_of(op: Fused) -> tuple[Op, ...]:
    return (op.first, op.second) if isinstance(op, SandwichNorm) else fusion.ops_of(op)

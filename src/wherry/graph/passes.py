"""Rewrites that save a pass over memory without changing a result."""

from collections import Counter
from dataclasses import replace

from wherry.graph.ops import Add, Linear, Op, Tensor


def fuse_residuals(ops: list[Op]) -> list[Op]:
    """Fold `x + linear(h)` into the linear op."""
    readers = Counter(tensor for op in ops for tensor in op.parts(Tensor))
    fused: list[Op] = []
    for op in ops:
        last = fused[-1] if fused else None
        if (
            isinstance(op, Add)
            and isinstance(last, Linear)
            and last.out is op.right
            and last.residual is None
            and readers[last.out] == 1
        ):
            fused[-1] = replace(last, out=op.out, residual=op.left)
        else:
            fused.append(op)
    return fused

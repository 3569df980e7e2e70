"""Adds a kernel's call to a step's table of kernels."""

from collections.abc import Sequence

from wherry.graph.effort import EffortModel
from wherry.graph.ops import Op
from wherry.phases import KernelUse
from wherry.step import Step


def meter(step: Step, kernel: str, duration: int, ops: Sequence[Op]) -> None:
    """`ops` are those whose main work the call does."""
    assert step.kernels is not None
    use = KernelUse(1, duration, *EffortModel(ops).of(step.chunks))
    step.kernels.setdefault(kernel, KernelUse()).add(use)

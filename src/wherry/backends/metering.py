"""Adds timed calls to a step's table of kernels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from wherry.graph.effort import EffortModel
from wherry.graph.ops import Op
from wherry.phases import KernelUse
from wherry.step import Step


class Meter:
    """For a fixed list of calls. It sums them by kernel, so that it adds little to a step."""

    def __init__(self, calls: Iterable[tuple[str, Sequence[Op]]]) -> None:
        """Each call is its kernel's name, and the ops whose main work it does."""
        self._kernels: list[str] = []
        ops_of = defaultdict[str, list[Op]](list)
        for kernel, ops in calls:
            self._kernels.append(kernel)
            ops_of[kernel] += ops
        self._counts = Counter(self._kernels)
        self._efforts = {kernel: EffortModel(ops) for kernel, ops in ops_of.items()}

    def record(self, step: Step, durations: Iterable[int]) -> None:
        assert step.kernels is not None
        spent = Counter[str]()
        for kernel, duration in zip(self._kernels, durations, strict=True):
            spent[kernel] += duration
        for kernel, effort in self._efforts.items():
            use = KernelUse(self._counts[kernel], spent[kernel], *effort.of(step.chunks))
            step.kernels.setdefault(kernel, KernelUse()).add(use)

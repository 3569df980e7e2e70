"""Adds timed calls to a step's table of kernels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from wherry.graph.cost import CostModel
from wherry.graph.ops import Op
from wherry.protocol.phases import KernelUse
from wherry.protocol.step import Step


class KernelProfiler:
    """Times a fixed list of calls. It sums them by kernel, so that it adds little to a step."""

    def __init__(self, calls: Iterable[tuple[str, Sequence[Op]]]) -> None:
        """Each call is its kernel's name, and the ops whose main work it does."""
        self._kernels: list[str] = []
        ops_of = defaultdict[str, list[Op]](list)
        for kernel, ops in calls:
            self._kernels.append(kernel)
            ops_of[kernel] += ops
        self._counts = Counter(self._kernels)
        self._cost_models = {kernel: CostModel(ops) for kernel, ops in ops_of.items()}

    def record(self, step: Step, durations: Iterable[int]) -> None:
        assert step.kernels is not None
        spent = Counter[str]()
        for kernel, duration in zip(self._kernels, durations, strict=True):
            spent[kernel] += duration
        for kernel, cost_model in self._cost_models.items():
            use = KernelUse(self._counts[kernel], spent[kernel], *cost_model.of(step.chunks))
            step.kernels.setdefault(kernel, KernelUse()).add(use)

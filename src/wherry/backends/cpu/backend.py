"""Runs a graph on this machine's processor."""

from wherry import machine, settings
from wherry.backends.cpu.inputs import float_rows
from wherry.backends.cpu.isa import Isa, chosen_isa
from wherry.backends.cpu.lowering import Lowering
from wherry.backends.cpu.team import Team
from wherry.backends.cpu.weights import load_matrices
from wherry.graph.ops import Graph, Linear
from wherry.step import CopyPage, Floats, Limits, Step


class CpuBackend:
    def __init__(
        self, graph: Graph, limits: Limits, threads: int | None = None, isa: Isa | None = None
    ) -> None:
        self.isa = isa or chosen_isa()
        self.threads = threads or settings.threads() or machine.usable_cores()
        self._team = Team(self.isa, self.threads)
        try:
            weights = (op.weight for op in graph.ops if isinstance(op, Linear))
            matrices = load_matrices(weights, self.isa, self._team)
            self._lowered = Lowering(graph, limits, self.isa, matrices, self.threads)
        except BaseException:
            self._team.close()
            raise
        self._output = float_rows(self._lowered.buffers[graph.output], graph.output.width)
        self._output_count = 0

    def submit(self, step: Step) -> None:
        inputs = self._lowered.inputs
        for edit in step.edits:
            if isinstance(edit, CopyPage):
                inputs.groups[edit.group].copy(edit.source, edit.target)
            else:
                inputs.groups[edit.group].discard(edit.page)
        self._output_count = inputs.write(step)
        self._team.play(self._lowered.tape)

    def collect(self) -> Floats:
        return self._output[: self._output_count]

    def close(self) -> None:
        self._team.close()

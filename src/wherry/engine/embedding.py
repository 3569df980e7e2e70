"""A sequence that is prefilled once, and pooled to one vector."""

from collections.abc import Callable

import numpy as np

from wherry.engine.sequence import Sequence
from wherry.errors import WherryError
from wherry.graph.graph import Graph
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import Floats, Outputs


class Embedding(Sequence):
    def __init__(
        self,
        input: SequenceInput,
        graph: Graph,
        on_vector: Callable[[Floats], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        super().__init__(input)
        self.needs_single_chunk, self._pooling = graph.reads_whole_texts, graph.pooling
        self._on_vector, self._on_error = on_vector, on_error

    def accept(self, rows: Outputs, drafts: list[int]) -> None:
        assert isinstance(rows, np.ndarray), "only logits come as their top few"
        vector = {"mean": rows, "last": rows[-1:]}.get(str(self._pooling), rows[:1]).mean(0)
        if not np.isfinite(vector).all():
            raise WherryError("the model gave values that are not numbers; download it again")
        self._on_vector(vector)

    def fail(self, error: Exception) -> None:
        self._on_error(error)

"""A matmul whose right answer is known to the last few bits."""

import numpy as np
from gguf import GGMLQuantizationType as Kind

from wherry.backends.cpu.panels import panel_for
from wherry.graph import ops
from wherry.weights.formats import F32, RUNNABLE, format_with_id
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened

from support.ggufs import decoded, random_rows
from support.stepping import graph_from

FORMATS = [*RUNNABLE, format_with_id(Kind.TQ1_0), format_with_id(Kind.TQ2_0)]


def lookup_graph(table, *later):
    """A graph that looks rows up in `table`, and applies `later` to them."""
    made = [ops.Embed(ops.Tensor(table.columns), table)]
    for make in later:
        made.append(make(made[-1].out))
    return graph_from(made)


def runnable(weight):
    return weight if weight.format in RUNNABLE else widened(weight)


def floats(array):
    return Weight("floats", F32, array.shape, array.astype(np.float32).tobytes())


class MatmulCase:
    def __init__(self, isa, format, rows=205, columns=1792):
        """With no `isa`, it is for a GPU."""
        random = np.random.default_rng(format.type_id)
        # Several runs of unpacked columns, several pairs of panels, and a short panel.
        columns = columns if format.block > 1 else 70
        stored = random_rows(random, format.type_id, rows, columns)
        self._weights = decoded(stored, format.type_id).astype(np.float64) * 0.5
        matrix = runnable(Weight("matrix", format, (rows, columns), stored.tobytes()))
        x = random.integers(-127, 128, (29, columns))
        # These make the largest sums that a row can reach, where 16-bit ones would overflow.
        x[0], x[1], x[2] = 127, -127, np.where(self._weights[0] > 0, 127, -127)
        x[3:, ::32] = 127
        codes = isa and panel_for(matrix.format, isa).activations.codes
        if codes and isa.limits_pairs(codes):
            x[:, 1::2] = (x[:, ::2] + x[:, 1::2]).clip(-127, 127) - x[:, ::2]
        self.x, self.tokens = x * 2.0 ** random.integers(-9, 9, (29, 1)), list(range(29))
        self.graph = lookup_graph(
            floats(self.x), lambda x: ops.Linear(ops.Tensor(rows), x, matrix, scale=0.5)
        )

    def check(self, found, tolerance=2e-6):
        error = np.abs(found - self.x @ self._weights.T)
        assert (error < tolerance * (np.abs(self.x) @ np.abs(self._weights.T))).all()

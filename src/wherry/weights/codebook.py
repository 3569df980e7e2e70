"""The codebooks of the IQ1, IQ2 and IQ3 formats, which come from the gguf package."""

import numpy as np
from numpy.typing import NDArray

from wherry.weights.formats import GridFormat


def ranks_of(format: GridFormat) -> NDArray[np.intp]:
    """Each entry's ranks, in rows of four."""
    import gguf  # Slow to import, and needed only for these formats.

    source = getattr(gguf.quants, format.name)
    source.init_grid()
    entries = source.grid.reshape(-1, format.entry_size // 4, 4)
    return np.asarray(np.searchsorted(source.grid_map, entries))

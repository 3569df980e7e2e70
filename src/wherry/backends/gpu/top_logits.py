"""The record in which a step returns the best of a row of logits, and leaves the rest on the GPU.

The ids are dealt into piles, and each pile gives its best few. Those are then ranked. The floor is
the highest score that was left out, so whatever is above it is certain, and the rest is not used.
Neighbouring ids go to different piles, since the common tokens lie together.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from wherry.protocol.step import Floats, TopLogits

PILES, FROM_A_PILE, LENGTH = 256, 4, 128
# A row's scores and ids, then its floor, all as floats.
RECORD = 2 * LENGTH + 1


def top_logits(records: Floats, width: int, whole: Callable[[int], Floats]) -> list[TopLogits]:
    length = min(LENGTH, width)
    scores, ids = records[:, :length], records[:, LENGTH : LENGTH + length].astype(np.intp)
    floors = np.maximum(records[:, -1], scores[:, -1]).tolist()
    order = ids.argsort(1)
    ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
    return [
        TopLogits(ids[n], scores[n], floor, partial(whole, n)) for n, floor in enumerate(floors)
    ]

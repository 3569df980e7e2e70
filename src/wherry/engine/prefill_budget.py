"""Learns how much prefill a step can take without making other streams stutter."""

import statistics
from collections import deque

from wherry.engine.scheduler import Plan

# A step that also prefills aims at up to this many of the streams' usual gaps. That leaves room
# for a step to take a sixth longer than predicted, and still stay under five.
_GAPS = 4.3
# Until there are measurements. On usual processors, reading the weights takes about as long as
# computing six tokens.
_FIRST_BUDGET = 8.0
_LEAST_BUDGET = 4.0
# Medians are taken over this many steps, so that one that the system held up changes nothing.
_DECODES, _PREFILLS = 15, 3


class PrefillBudget:
    def __init__(self) -> None:
        self._gaps = deque[float](maxlen=_DECODES)
        # Of steps with both streams and prompts. Full steps of prompts do more in their time.
        self._seconds_per_cost = deque[float](maxlen=_PREFILLS)

    def tokens(self, stream_cost: float) -> float:
        """The budget beside streams whose tokens have that cost."""
        if not self._gaps or not self._seconds_per_cost:
            return _FIRST_BUDGET
        gap = statistics.median(self._gaps) / statistics.median_high(self._seconds_per_cost)
        # Streams that have joined since the gap was measured have made it longer.
        return max(_LEAST_BUDGET, _GAPS * max(gap, stream_cost) - stream_cost)

    def record(self, plan: Plan, seconds: float) -> None:
        if not plan.has_prefill:
            self._gaps.append(seconds)
        elif plan.has_decode:
            self._seconds_per_cost.append(seconds / plan.cost)

"""Learns how much prefill a step can take without making other streams stutter."""

from wherry.engine.scheduler import Plan

# A step that also prefills aims at this many of the streams' usual gaps. That leaves room
# for a step to take twice as long as predicted, and still stay under five.
_GAPS = 2.5
# Until there are measurements. On usual processors, reading the weights takes about as long as
# computing six tokens.
_FIRST_BUDGET = 8.0
_LEAST_BUDGET = 4.0
_SMOOTHING = 0.25


class PrefillBudget:
    def __init__(self) -> None:
        self._gap: float | None = None
        self._seconds_per_cost: float | None = None

    def tokens(self, stream_cost: float) -> float:
        """The budget beside streams whose tokens have that cost."""
        if not self._gap or not self._seconds_per_cost:
            return _FIRST_BUDGET
        # Streams that have joined since the gap was measured have made it longer.
        gap = max(self._gap / self._seconds_per_cost, stream_cost)
        return max(_LEAST_BUDGET, _GAPS * gap - stream_cost)

    def record(self, plan: Plan, seconds: float) -> None:
        if plan.is_decode_only:
            self._gap = _smoothed(self._gap, seconds)
        else:
            self._seconds_per_cost = _smoothed(self._seconds_per_cost, seconds / plan.cost)


def _smoothed(average: float | None, sample: float) -> float:
    return sample if average is None else average + _SMOOTHING * (sample - average)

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
        self._stream_cost = 0.0

    @property
    def tokens(self) -> float:
        if not self._gap or not self._seconds_per_cost:
            return _FIRST_BUDGET
        return max(_LEAST_BUDGET, _GAPS * self._gap / self._seconds_per_cost - self._stream_cost)

    def record(self, plan: Plan, seconds: float) -> None:
        if plan.is_decode_only:
            self._gap, self._stream_cost = _smoothed(self._gap, seconds), plan.cost
        else:
            self._seconds_per_cost = _smoothed(self._seconds_per_cost, seconds / plan.cost)


def _smoothed(average: float | None, sample: float) -> float:
    return sample if average is None else average + _SMOOTHING * (sample - average)

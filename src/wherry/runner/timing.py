"""Times a job from its arrival in the runner to its last event."""

import time

from wherry.engine.generation import Generation
from wherry.engine.sequence import Sequence
from wherry.protocol.messages import Event, Timed, is_last
from wherry.protocol.phases import Phase, Stopwatch, filled
from wherry.runner.output_processor import Sink


class JobClock:
    """A sink that passes events on, with the job's phases ahead of the last."""

    def __init__(self, sink: Sink) -> None:
        self.preparation = Stopwatch()
        self.sequences: list[Sequence] = []
        self._sink, self._arrived = sink, time.perf_counter_ns()

    def __call__(self, event: Event) -> None:
        if is_last(event):
            self._sink(Timed(self._phases(time.perf_counter_ns())))
        self._sink(event)

    def _phases(self, now: int) -> list[Phase]:
        # Of several texts to embed, the last to start is the one that the job has waited for.
        sequence = max(self.sequences, key=lambda each: each.started_ns or 0, default=None)
        started = (sequence and sequence.started_ns) or now
        phases = filled(
            sorted(self.preparation.phases(), key=lambda phase: phase.name),
            started - self._arrived,
            "queue",
        )
        if sequence and sequence.started_ns:
            first, (prefill, decode) = sequence.first_output_ns or now, sequence.stats
            phases.append(
                prefill.phase("prefill", first - started, cached_tokens=sequence.cached_tokens)
            )
            name, facts = "pool", {"preemptions": sequence.preemptions}
            if isinstance(sequence, Generation):
                name, decode.tokens = "decode", sequence.generated
                facts.update(
                    draft_tokens=sequence.draft_tokens, accepted_tokens=sequence.accepted_tokens
                )
            phases.append(decode.phase(name, now - first, **facts))
        return phases

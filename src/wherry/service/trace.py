"""One request's account of its time."""

import secrets
import time

from wherry.protocol.messages import Delta, Embedded, Event, Finished, Json, Started, Timed
from wherry.protocol.phases import Phase, filled

# What a request can ask its trace to hold.
EXTRAS = ("prompt", "kernels")


class Trace:
    """A trace's phases lie end to end from the request's arrival. It holds text only if asked."""

    def __init__(self, extras: frozenset[str] = frozenset()) -> None:
        self.id, self.extras = secrets.token_hex(8), extras
        self.arrived_ns = time.monotonic_ns()
        self.model = ""
        self.phases: list[Phase] = []
        self.counts = dict.fromkeys(("prompt_tokens", "cached_tokens", "output_tokens"), 0)
        self.first_token: int | None = None
        self.devices: list[str] = []
        self.replica: int | None = None
        self.prompt: Json | None = None

    @property
    def elapsed(self) -> int:
        return time.monotonic_ns() - self.arrived_ns

    @property
    def duration(self) -> int:
        return sum(phase.duration for phase in self.phases)

    def mark(self, name: str, children: list[Phase] | None = None) -> None:
        """Adds a phase for the time since the last. Of `children`, the request has seen the end."""
        duration = left = self.elapsed - self.duration
        seen = []
        for child in reversed(children or []):
            seen.append(Phase(child.name, min(child.duration, left)))
            left -= seen[-1].duration
        self.phases.append(
            Phase(name, duration, filled(seen[::-1], duration, "other") if seen else [])
        )


class JobTrace:
    """Follows one of a request's jobs. The phases that count are those of the last to end."""

    def __init__(self, trace: Trace, before: int) -> None:
        """`before` is how many of the trace's phases come before any job."""
        self._trace, self._before = trace, before
        self._last_delta = 0

    def see(self, event: Event) -> int | None:
        """Gives the time since the job's last text, if this is more."""
        trace, counts = self._trace, self._trace.counts
        match event:
            case Delta():
                last, self._last_delta = self._last_delta, trace.elapsed
                trace.first_token = trace.first_token or self._last_delta
                return self._last_delta - last if last else None
            case Started(prompt_text=str(text)):
                trace.prompt = {"text": text, "tokens": event.prompt_pieces}
            case Timed():
                trace.phases[self._before :] = event.phases
                trace.mark("relay")
            case Finished() | Embedded():
                counts["prompt_tokens"] += event.prompt_tokens
                if isinstance(event, Finished):
                    trace.first_token = trace.first_token or trace.elapsed
                    counts["cached_tokens"] += event.cached_tokens
                    counts["output_tokens"] += event.output_tokens
        return None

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
        self.arrived_ns = time.perf_counter_ns()
        self.model = ""
        self.phases: list[Phase] = []
        self.counts = dict.fromkeys(("prompt_tokens", "cached_tokens", "output_tokens"), 0)
        self.first_token: int | None = None
        self.last_token = self.truncated_tokens = 0
        # What its jobs cut or lowered. They quote no text.
        self.warnings: list[str] = []
        self.devices: list[str] = []
        self.replica: int | None = None
        self.prompt: Json | None = None

    @property
    def elapsed(self) -> int:
        return time.perf_counter_ns() - self.arrived_ns

    @property
    def duration(self) -> int:
        return sum(phase.duration for phase in self.phases)

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of its replies together, after the first token."""
        tokens, spent = self.counts["output_tokens"] - 1, self.last_token - (self.first_token or 0)
        return round(tokens / spent * 1e9, 1) if tokens > 0 and spent > 0 else None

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

    def __init__(self, trace: Trace, before: int, echoes: bool = False) -> None:
        """`before` is how many of the trace's phases come before any job."""
        self._trace, self._before, self._is_prompt_due = trace, before, echoes
        self._echoes, self._last_delta, self._deltas = echoes, 0, 0

    def see(self, event: Event) -> int | None:
        """Gives the time since the job's last text, if this is more."""
        trace, counts = self._trace, self._trace.counts
        match event:
            case Delta() if self._echoes and (self._is_prompt_due or not event.text):
                self._is_prompt_due = False
            case Delta():
                # Until the job ends and tells the true count, each text passes for a token.
                self._deltas += 1
                counts["output_tokens"] += 1
                last, self._last_delta = self._last_delta, trace.elapsed
                trace.first_token = trace.first_token or self._last_delta
                trace.last_token = self._last_delta
                return self._last_delta - last if last else None
            case Started():
                counts["prompt_tokens"] += event.prompt_tokens
                if event.prompt_text is not None:
                    trace.prompt = {"text": event.prompt_text, "tokens": event.prompt_pieces}
            case Timed():
                trace.phases[self._before :] = event.phases
                trace.mark("relay")
            case Finished() | Embedded():
                trace.truncated_tokens += event.truncated_tokens
                trace.warnings += [text for text in event.warnings if text not in trace.warnings]
                if isinstance(event, Embedded):
                    counts["prompt_tokens"] += event.prompt_tokens
                else:
                    trace.last_token = trace.elapsed
                    trace.first_token = trace.first_token or trace.last_token
                    counts["cached_tokens"] += event.cached_tokens
                    counts["output_tokens"] += event.output_tokens - self._deltas
        return None

"""One request's account of its time."""

import secrets
import time
from datetime import datetime

from wherry.protocol.messages import Delta, Embedded, Event, Finished, Json, Started, Timed
from wherry.protocol.phases import Phase, filled

# What a request can ask its trace to hold, in this header.
HEADER, EXTRAS = "x-wherry-trace", ("prompt", "kernels")


class Trace:
    """Its phases lie end to end from the request's arrival. It holds text only if asked."""

    def __init__(self, method: str, path: str, extras: frozenset[str] = frozenset()) -> None:
        self.id, self.extras = secrets.token_hex(8), extras
        # The id that the caller is told. One that opens the prompt's text is shown nowhere else.
        self.callers_id = secrets.token_hex(8) if "prompt" in extras else self.id
        self.method, self.path = method, path
        self.arrived, self.arrived_ns = time.time_ns(), time.monotonic_ns()
        self.model = ""
        # 499 until there is an answer, as for a client that has left.
        self.status, self.is_open = 499, True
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
        """What has happened since the last phase. Of `children`, it has seen the end."""
        duration = left = self.elapsed - self.duration
        seen = []
        for child in reversed(children or []):
            seen.append(Phase(child.name, min(child.duration, left)))
            left -= seen[-1].duration
        self.phases.append(
            Phase(name, duration, filled(seen[::-1], duration, "other") if seen else [])
        )

    def close(self) -> None:
        if not self.phases or self.status >= 400:
            self.mark("unfinished" if self.phases else "handle")
        self.is_open = False

    def summary(self) -> Json:
        return {
            "id": self.id,
            "created_at": datetime.fromtimestamp(self.arrived / 1e9).astimezone().isoformat(),
            "method": self.method,
            "path": self.path,
            "model": self.model,
            "status": None if self.is_open else self.status,
            "total_duration": self.elapsed if self.is_open else self.duration,
            "first_token_duration": self.first_token,
            **self.counts,
            **({} if self.replica is None else {"replica": self.replica}),
        }

    def as_json(self, for_caller: bool = False) -> Json:
        summary = self.summary()
        phases = filled(self.phases, summary["total_duration"], "under way")
        prompt = (
            {"id": self.callers_id, "prompt": self.prompt} if for_caller and self.prompt else {}
        )
        return summary | {"devices": self.devices, "phases": phases} | prompt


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

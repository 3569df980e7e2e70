"""A trace with what HTTP adds to it: a route, a status, and its JSON."""

import secrets
import time
from datetime import datetime

from wherry.protocol.messages import Json
from wherry.protocol.phases import filled
from wherry.service.trace import Trace

# A request names its trace's extras in this header.
HEADER = "x-wherry-trace"


class HttpTrace(Trace):
    def __init__(self, method: str, path: str, extras: frozenset[str]) -> None:
        super().__init__(extras)
        # The id that the caller is told. One that opens the prompt's text is shown nowhere else.
        self.callers_id = secrets.token_hex(8) if "prompt" in extras else self.id
        self.method, self.path = method, path
        self.arrived = time.time_ns()
        # 499 until there is an answer, as for a client that has left.
        self.status, self.is_open = 499, True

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

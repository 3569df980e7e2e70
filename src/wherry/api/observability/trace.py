"""A trace with what HTTP adds to it: a route, a status, and its JSON."""

import secrets
import time
from datetime import datetime

from wherry.api.statuses import STATUSES, Failure
from wherry.errors import BadOutputError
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
        self.status, self.is_open, self.cause = 499, True, ""
        # Whether it asks a model for something, and the name that it gave, which may be no model's.
        self.is_for_model, self.named_model = False, ""

    @property
    def is_listed(self) -> bool:
        return self.is_for_model or bool(self.model)

    def response_id(self, prefix: str) -> str:
        return prefix + self.callers_id

    def fail(self, failure: Failure) -> None:
        # The details of a bad output quote it, and others may read this.
        is_quoting = failure.status == STATUSES[BadOutputError.code]
        self.cause = failure.message.partition(" (")[0] if is_quoting else failure.message
        self.status = failure.status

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
            "model": self.model or self.named_model,
            "status": None if self.is_open else self.status,
            "total_duration": self.elapsed if self.is_open else self.duration,
            "first_token_duration": self.first_token,
            "tokens_per_second": self.tokens_per_second,
            **self.counts,
            "truncated_tokens": self.truncated_tokens,
            **({"cause": self.cause} if self.cause else {}),
            **({"warnings": self.warnings} if self.warnings else {}),
            **({} if self.replica is None else {"replica": self.replica}),
        }

    def as_json(self, for_caller: bool = False) -> Json:
        summary = self.summary()
        phases = filled(self.phases, summary["total_duration"], "under way")
        prompt = (
            {"id": self.callers_id, "prompt": self.prompt} if for_caller and self.prompt else {}
        )
        return summary | {"devices": self.devices, "phases": phases} | prompt

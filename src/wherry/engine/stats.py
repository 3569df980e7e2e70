"""Keeps account of what each sequence's time goes to."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from wherry.protocol.phases import KernelUse, Phase, filled


@dataclass
class SequenceStats:
    """The times of one sequence's prefill, or of its decode, in nanoseconds."""

    # What its steps would have taken without the others in them.
    model: int = 0
    sampling: int = 0
    # Planning, drafting, and reading from the disk cache.
    planning: int = 0
    others: int = 0
    tokens: int = 0
    # Of the whole steps that it was in.
    step_time: int = 0
    step_bytes: int = 0
    step_operations: int = 0
    # How many of those had each number of sequences.
    batch_sizes: Counter[int] = field(default_factory=Counter)
    kernels: defaultdict[str, KernelUse] = field(default_factory=lambda: defaultdict(KernelUse))

    def phase(self, name: str, duration: int, **facts: object) -> Phase:
        parts = {
            "plan": self.planning,
            "model": self.model,
            "sample": self.sampling,
            "other requests": self.others,
        }
        children = filled([Phase(*part) for part in parts.items()], duration, "engine")
        steps = {
            "count": self.batch_sizes.total(),
            "duration": self.step_time,
            "bytes": self.step_bytes,
            "operations": self.step_operations,
        }
        known = {"tokens": self.tokens, "steps": steps, "batch_sizes": dict(self.batch_sizes)}
        kernels = {"kernels": dict(self.kernels)} if self.kernels else {}
        return Phase(name, duration, children, known | facts | kernels)

"""The memory that a graph needs, worked out from the file's header alone."""

from collections import defaultdict
from dataclasses import dataclass, replace

from wherry.errors import NoRoomError
from wherry.graph.ops import Embed, Graph, Rows, Tensor
from wherry.step import PAGE_TOKENS, CacheGroup, Limits
from wherry.units import ceil_div, format_size
from wherry.weights.tensor import Weight

# Enough to hide the reading of the weights behind arithmetic, and a whole number of tiles.
STEP_TOKENS = 192
# The interpreter, its libraries, compiled kernels and a large tokenizer.
RUNTIME_BYTES = 200_000_000
# A model that cannot hold this much of its context is not worth loading.
_LEAST_CONTEXT = 2048
# The cache stops growing when it could hold this many full contexts, or this many tokens.
_AMPLE_CONTEXTS, _AMPLE_TOKENS = 4, 4096


def share_buffers(graph: Graph) -> dict[Tensor, Tensor]:
    """For each tensor, the first one to use its buffer. A buffer is free after its last reader."""
    last_reader = {tensor: op for op in graph.ops for tensor in op.parts(Tensor)}
    free: dict[tuple[int, Rows], list[Tensor]] = defaultdict(list)
    owners: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        spare = free[op.out.width, op.out.rows]
        owners[op.out] = spare.pop(0) if spare else op.out
        for tensor in dict.fromkeys(op.parts(Tensor)):
            if last_reader[tensor] is op:
                free[tensor.width, tensor.rows].append(owners[tensor])
    return owners


def row_capacity(rows: Rows, limits: Limits) -> int:
    return limits.step_tokens if rows is Rows.TOKENS else limits.step_outputs


@dataclass(frozen=True)
class MemoryPlan:
    # The weights, the workspace and the runtime.
    fixed_bytes: int
    groups: tuple[CacheGroup, ...]
    trained_context: int
    # All but the context and the cache, which depend on the grant.
    step_limits: Limits

    def bytes_for(self, context: int) -> int:
        """The least that can serve one request of that length."""
        return self.fixed_bytes + self._cache_bytes(min(context, self.trained_context))

    @property
    def least_bytes(self) -> int:
        return self.bytes_for(_LEAST_CONTEXT)

    @property
    def _ample_cache_bytes(self) -> int:
        tokens = max(_AMPLE_CONTEXTS * self.trained_context, _AMPLE_TOKENS)
        return ceil_div(tokens, PAGE_TOKENS) * sum(group.page_bytes for group in self.groups)

    def grant(self, room: int, context: int | None = None) -> int:
        """How much of `room` to take. Unless `context` needs it, half of the spare stays free."""
        wanted = self.fixed_bytes + min(self._ample_cache_bytes, (room - self.fixed_bytes) // 2)
        return min(room, max(wanted, self.least_bytes, self.bytes_for(context or 0)))

    def require(self, room: int, label: str) -> None:
        if room < self.least_bytes:
            raise NoRoomError(
                f"{label} needs {format_size(self.least_bytes)} of memory and only "
                f"{format_size(room)} is available; use a smaller model or quantization, "
                "or free some memory"
            )

    def limits(self, grant: int) -> Limits:
        cache = grant - self.fixed_bytes
        fits, too_long = 0, self.trained_context + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            fits, too_long = (
                (middle, too_long) if self._cache_bytes(middle) <= cache else (fits, middle)
            )
        return replace(self.step_limits, context=fits, cache_bytes=cache)

    def _cache_bytes(self, context: int) -> int:
        step_tokens = self.step_limits.step_tokens
        return sum(g.most_pages(context, step_tokens) * g.page_bytes for g in self.groups)


def plan_memory(graph: Graph, sequences: int) -> MemoryPlan:
    # Embedding tables stay in the file's mapping, which the system can reclaim.
    held = {weight for op in graph.ops if not isinstance(op, Embed) for weight in op.parts(Weight)}
    limits = _step_limits(graph, sequences)
    buffers = set(share_buffers(graph).values())
    workspace = sum(4 * tensor.width * row_capacity(tensor.rows, limits) for tensor in buffers)
    fixed = sum(weight.size for weight in held) + workspace + RUNTIME_BYTES
    return MemoryPlan(fixed, graph.cache_groups, graph.context_length, limits)


def _step_limits(graph: Graph, sequences: int) -> Limits:
    if graph.pooling:
        # A text to embed is computed in one step.
        tokens = max(STEP_TOKENS, graph.context_length)
        return Limits(tokens, tokens, sequences, context=0, cache_bytes=0)
    return Limits(max(STEP_TOKENS, 2 * sequences), sequences, sequences, context=0, cache_bytes=0)

"""A reply under way, and a whole one."""

import asyncio
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

from wherry.errors import WherryError
from wherry.protocol.messages import Delta, Logprob, ToolCall, join_deltas
from wherry.service.reply import AsyncReply
from wherry.service.state import RequestState

_CANCELLED = "the reply was cancelled before its end"


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    thinking: str
    tool_calls: tuple[ToolCall, ...]
    done_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    truncated_tokens: int
    output_tokens: int
    warnings: tuple[str, ...]
    logprobs: tuple[Logprob, ...] = ()


class AsyncStream:
    """A reply under way. Iterate for its text as it comes, or await `result` for all of it."""

    def __init__(self, reply: AsyncReply, state: RequestState) -> None:
        self._reply, self._loop = reply, asyncio.get_running_loop()
        self._deltas: list[Delta] = []
        self._release = weakref.finalize(self, state.release)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while self._release.alive:
                self._deltas.append(delta := await anext(self._reply))
                if delta.text:
                    return delta.text
        except asyncio.CancelledError:
            self.cancel()
            raise
        except WherryError:
            if self._release.alive:
                raise
        raise StopAsyncIteration

    async def result(self) -> Reply:
        async for _ in self:
            pass
        if not self._reply.is_finished:
            raise WherryError(_CANCELLED)
        whole, finished = join_deltas(self._deltas), self._reply.finished
        return Reply(
            text=whole.text,
            thinking=whole.thinking,
            tool_calls=whole.tool_calls,
            done_reason=finished.reason,
            prompt_tokens=finished.prompt_tokens,
            cached_tokens=finished.cached_tokens,
            truncated_tokens=finished.truncated_tokens,
            output_tokens=finished.output_tokens,
            warnings=tuple(self._reply.warnings),
            logprobs=whole.logprobs,
        )

    def cancel(self) -> None:
        """Stops the work, as dropping the stream does, or cancelling a task that waits for it."""
        self._release()
        with suppress(RuntimeError):  # On a loop that has closed, nobody is waiting.
            self._loop.call_soon_threadsafe(self._reply.fail, WherryError(_CANCELLED))

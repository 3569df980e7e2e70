"""A sequence that grows by sampling."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from wherry.engine.prompt_scores import PromptScores
from wherry.engine.sampler import Draw, Sampler, Scores, log_softmax
from wherry.engine.sequence import Sequence
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import Floats, Logits, Outputs, TopLogits, whole_row

Reason = Literal["stop", "length"]


class Listener(Protocol):
    """The receiver of a generation's tokens, which is called on the engine's thread."""

    def on_prompt_scores(self, scores: PromptScores) -> None:
        """More of the prompt's tokens have their scores."""

    def on_token(self, token: int, scores: Scores | None) -> bool:
        """Returns whether to go on."""

    def on_end_token(self, token: int, scores: Scores | None) -> None: ...

    def on_finish(self, generation: "Generation", reason: Reason) -> None: ...

    def on_error(self, error: Exception) -> None: ...


class Constraint(Protocol):
    @property
    def binds(self) -> bool:
        """True if the constraint has a mask for the next token."""

    def mask(self, logits: Floats) -> None:
        """Sets the logits of the tokens that may not come next to minus infinity."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class StopCriteria:
    end_tokens: Set[int]
    max_tokens: int
    context: int
    # When the context is full, keep this many tokens and the newer half of the rest. None ends.
    keep_on_shift: int | None = None
    # The most that one step may check.
    max_draft_tokens: int = 0
    # No end token is drawn before there are this many.
    min_tokens: int = 0


class Generation(Sequence):
    def __init__(
        self,
        prompt: SequenceInput,
        stop: StopCriteria,
        sampler: Sampler,
        listener: Listener,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        super().__init__(prompt.copy())
        self.generated = 0
        self._sampled = 0
        self._unemitted: list[tuple[int, Scores | None]] = []
        self.draft_tokens = self.accepted_tokens = 0
        self.shifted_out = 0
        self._stop, self._sampler, self._listener = stop, sampler, listener
        self._constraint, self._top_logprobs = constraint, top_logprobs

    @property
    def context(self) -> int:
        return self._stop.context

    @property
    def max_draft_tokens(self) -> int:
        stop = self._stop
        left = min(stop.max_tokens - self._sampled - 1, stop.context - len(self.tokens))
        return max(0, min(stop.max_draft_tokens, left))

    def draw_from(self, row: TopLogits) -> Draw | None:
        needs_all = self._top_logprobs is not None or (self._constraint and self._constraint.binds)
        needs_all = needs_all or self._sampled < self._stop.min_tokens
        return None if needs_all else Draw(self._sampler, row, self.tokens, self._sampled)

    def score(self, rows: Outputs) -> bool:
        assert self.prompt_scores
        super().score(rows)
        self._listener.on_prompt_scores(self.prompt_scores)
        return True

    def accept(self, rows: Outputs, drafts: list[int]) -> SequenceInput | None:
        """Each token is drawn as it would be without speculation, so drafts change no reply."""
        stop = self._stop
        if stop.max_tokens == 0:
            return self._finish("length")
        for row, draft in zip(rows, [*drafts, None], strict=True):
            token, scores = self._sample(row)
            self._sampled += 1
            self._unemitted.append((token, scores))
            self.input.append(token)
            if token != draft or token in stop.end_tokens:
                break
            self.accepted_tokens += 1
        self.draft_tokens += len(drafts)
        is_full = len(self.tokens) > stop.context
        is_last = token in stop.end_tokens or self._sampled == stop.max_tokens
        if (is_last or is_full or self._sampled == 1) and not self.emit():
            return None
        if is_last or (is_full and stop.keep_on_shift is None):
            return self._finish("length")
        return self._shifted() if is_full else self.input

    def emit(self) -> bool:
        accepted, self._unemitted = self._unemitted, []
        for token, scores in accepted:
            self.generated += 1
            if is_end := token in self._stop.end_tokens:
                self._listener.on_end_token(token, scores)
            if is_end or not self._listener.on_token(token, scores):
                self._finish("stop")
                return False
        return True

    def outgrow(self) -> SequenceInput | None:
        """A reply that has begun has reached the end of its context, which has shrunk."""
        if not self._sampled:
            return super().outgrow()
        if not self.emit():
            return None
        stop = self._stop = replace(self._stop, context=len(self.tokens) - 1)
        can_shift = stop.keep_on_shift is not None and stop.keep_on_shift < stop.context
        return self._shifted() if can_shift else self._finish("length")

    def fail(self, error: Exception) -> None:
        if self.emit():
            self._listener.on_error(error)

    def _sample(self, logits: Logits) -> tuple[int, Scores | None]:
        logprobs = None
        if self._top_logprobs is not None:
            logprobs = log_softmax(logits := whole_row(logits))
        if self._constraint and self._constraint.binds:
            self._constraint.mask(logits := whole_row(logits))
        if self._sampled < self._stop.min_tokens:
            logits = whole_row(logits)
            logits[list(self._stop.end_tokens)] = float("-inf")
        token, self.drawn = self.drawn, None
        if token is None:
            token = self._sampler.choose(logits, self.tokens, self._sampled)
        if self._constraint and token not in self._stop.end_tokens:
            self._constraint.advance(token)
        if logprobs is None:
            return token, None
        return token, Scores.of(logprobs, token, self._top_logprobs or 0)

    def _shifted(self) -> SequenceInput:
        keep = self._stop.keep_on_shift or 0
        dropped = max(1, (self._stop.context - keep) // 2)
        shorter = self.input.cut(keep, keep + dropped)
        self.shifted_out += len(self.tokens) - len(shorter.tokens)
        return shorter

    def _finish(self, reason: Reason) -> SequenceInput | None:
        self._listener.on_finish(self, reason)
        return None

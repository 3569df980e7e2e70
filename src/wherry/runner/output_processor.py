"""Turns one generation's tokens into events."""

import time
from collections.abc import Callable

from wherry.engine.generation import Generation, Reason, Scores
from wherry.protocol.messages import Delta, Event, Failed, Finished, Logprob
from wherry.text.constraints.validation import ReplyCheck
from wherry.text.context import Context
from wherry.text.output import OutputStream
from wherry.text.prompt import Prompt
from wherry.text.tokenizer import Tokenizer

Sink = Callable[[Event], None]


class OutputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        context: Context,
        output: OutputStream,
        check: ReplyCheck | None,
        sink: Sink,
        wants_context: bool,
    ) -> None:
        self._tokenizer, self._prompt, self._output, self._sink = tokenizer, prompt, output, sink
        self._context, self._check, self._wants_context = context, check, wants_context
        self._tokens: list[int] = []
        self._thinking_tokens = 0

    def on_token(self, token: int, scores: Scores | None) -> bool:
        piece_of = self._tokenizer.vocabulary.piece
        piece, logprob = piece_of(token), None
        if scores:
            others = tuple(Logprob(piece_of(other), score) for other, score in scores.alternatives)
            logprob = Logprob(piece, scores.chosen, others)
        self._tokens.append(token)
        self._send(self._output.feed(piece, logprob))
        return not self._output.is_done

    def on_finish(self, generation: Generation, reason: Reason) -> None:
        self._send(self._output.finish(is_cut=reason == "length"))
        if self._check and reason == "stop":
            self._check.finish()
        warnings, context = list(self._prompt.warnings), self._context
        if generation.context < context.tokens:
            context = Context(generation.context, is_chosen=False, bound_by="memory")
        is_full = reason == "length" and len(generation.tokens) > context.tokens
        if generation.shifted_out:
            warnings.append(
                f"the context filled up during the reply, and its {generation.shifted_out} oldest "
                f"tokens were forgotten; to keep them, {context.remedy}"
            )
        elif is_full:
            warnings.append(
                f"the reply was cut off at the end of the context of {context.tokens} tokens; "
                f"{context.remedy}, or set shift to let it go on and forget its start"
            )
        first, input = generation.first_output_ns, self._prompt.input
        towers = sum(source.nanoseconds for source in {p.source for p in input.pictures})
        self._sink(
            Finished(
                reason=reason,
                is_context_full=is_full and not generation.shifted_out,
                stop_string=self._output.stop_string,
                prompt_tokens=len(self._prompt.tokens),
                cached_tokens=generation.cached_tokens or 0,
                truncated_tokens=self._prompt.truncated_tokens,
                output_tokens=generation.generated,
                thinking_tokens=self._thinking_tokens,
                draft_tokens=generation.draft_tokens,
                accepted_tokens=generation.accepted_tokens,
                prompt_ns=towers + first - (generation.started_ns or first),
                output_ns=max(1, time.monotonic_ns() - first),
                context=input.text_tokens + self._shown_tokens() if self._wants_context else [],
                warnings=warnings,
            )
        )

    def on_error(self, error: Exception) -> None:
        self._sink(Failed.of(error))

    def _send(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if self._check:
                self._check.see(delta)
            self._sink(delta)
            if delta.thinking:
                self._thinking_tokens = len(self._tokens)

    def _shown_tokens(self) -> list[int]:
        if self._output.stop_string is None:
            return self._tokens
        # The stop string may begin inside a token.
        return self._tokenizer.encode_plain(self._output.text, space_prefix=False)

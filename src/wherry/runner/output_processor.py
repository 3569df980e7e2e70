"""Turns one generation's tokens into events."""

import time
from collections.abc import Callable

from wherry.engine.generation import Generation, Reason
from wherry.engine.prompt_scores import PromptScores
from wherry.engine.sampler import Scores
from wherry.protocol.messages import Delta, Event, Failed, Finished, Logprob, Request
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
        request: Request,
    ) -> None:
        self._tokenizer, self._prompt, self._output, self._sink = tokenizer, prompt, output, sink
        self._context, self._check, self._request = context, check, request
        self._tokens: list[int] = []
        self._thinking_tokens = self._scored_tokens = 0

    def on_prompt_scores(self, scores: PromptScores) -> None:
        if new := range(self._scored_tokens, scores.count):
            tokens, self._scored_tokens = self._prompt.tokens, scores.count
            self._sink(Delta(logprobs=tuple(self._logprob(tokens[n], scores[n]) for n in new)))

    def on_token(self, token: int, scores: Scores | None) -> bool:
        vocabulary, request = self._tokenizer.vocabulary, self._request
        self._tokens.append(token)
        logprob = self._logprob(token, scores) if scores else None
        # Evaluations count from the end, so no entry may go missing with a stop string.
        if logprob and request.echo:
            self._sink(Delta(logprobs=(logprob,)))
            logprob = None
        is_hidden = token in vocabulary.end_tokens
        piece, may_stop = vocabulary.piece(token), len(self._tokens) > request.min_tokens
        deltas = self._output.feed(b"" if is_hidden else piece, logprob, may_stop)
        self._send(deltas or [Delta()] * is_hidden)
        return not self._output.is_done

    def on_end_token(self, token: int, scores: Scores | None) -> None:
        if scores and self._request.echo:
            self._sink(Delta(logprobs=(self._logprob(token, scores),)))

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
        wants_context = self._request.context is not None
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
                output_ns=max(1, time.perf_counter_ns() - first),
                context=input.text_tokens + self._shown_tokens() if wants_context else [],
                warnings=warnings,
            )
        )

    def on_error(self, error: Exception) -> None:
        self._sink(Failed.of(error))

    def _logprob(self, token: int, scores: Scores) -> Logprob:
        piece_of = self._tokenizer.vocabulary.piece
        others = tuple(Logprob(piece_of(other), score) for other, score in scores.alternatives)
        return Logprob(piece_of(token), scores.chosen, others)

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

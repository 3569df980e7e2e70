"""Closes a model's thinking after a number of tokens, so that its answer follows."""

import codecs

import numpy as np

from wherry.protocol.step import Floats
from wherry.text.constraints.masks import Grammar
from wherry.text.reply.parser import ReplyFormat
from wherry.text.tokenizer import Tokenizer

# The most tokens that may go to finishing a character.
_GRACE_TOKENS = 3


class ThinkingBudget:
    """A bound on thinking, which applies the reply's grammar too, if there is one."""

    def __init__(
        self, tokens: int, reply_format: ReplyFormat, tokenizer: Tokenizer, grammar: Grammar | None
    ) -> None:
        assert reply_format.thinking
        self._tags, self._tokenizer, self._grammar = reply_format.thinking, tokenizer, grammar
        channels, self._gap = reply_format.channels, reply_format.channels.gap
        # In Harmony a call, an answer or another thought may follow. The answer is forced if no
        # call is possible, or if the model has gone back to thinking.
        self._to_answer = self._tags.closing + channels.gap + channels.answer_opening
        self._closing = self._tags.closing + channels.gap if reply_format.tools else self._to_answer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._left, self._is_thinking = tokens, reply_format.is_thinking
        # What was written since the last tag. It is None once the answer has begun.
        self._tail: str | None = ""
        self._due: list[int] = []
        self._close_if_spent()

    @property
    def binds(self) -> bool:
        return bool(self._due or self._grammar)

    def mask(self, logits: Floats) -> None:
        if self._grammar:
            self._grammar.mask(logits)
        if self._due and logits[self._due[0]] > -np.inf:
            logits[:] = -np.inf
            logits[self._due[0]] = 0

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)
        self._due = self._due[1:] if self._due[:1] == [token] else []
        if self._tail is None:
            return
        self._left -= self._is_thinking
        self._tail += self._decoder.decode(self._tokenizer.vocabulary.piece(token))
        opening, closing = self._tags
        while (tag := closing if self._is_thinking else opening) in self._tail:
            self._tail, self._is_thinking = self._tail.partition(tag)[2], not self._is_thinking
        if self._is_thinking:
            self._tail = self._tail[-len(closing) :]
            self._close_if_spent()
        elif not (self._gap + opening).startswith(start := self._tail.lstrip()):
            self._tail = self._tail if opening.startswith(start) else None

    def _close_if_spent(self) -> None:
        is_between_characters = not self._decoder.getstate()[0] or self._left <= -_GRACE_TOKENS
        if self._is_thinking and self._left <= 0 and not self._due and is_between_characters:
            self._due = self._tokenizer.encode(self._closing)
            self._closing = self._to_answer

"""Turns grammars into masks over a model's tokens."""

import re

import llguidance
import numpy as np

from wherry.errors import RequestError
from wherry.protocol.step import Floats
from wherry.text.reply.syntax import Tags
from wherry.text.tokenizer import Tokenizer, any_of
from wherry.text.vocabulary import Vocabulary

# For each byte of a mask, the highest logit that each of its eight tokens may keep.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"),
    np.float32(np.inf),
    np.float32(-np.inf),
)


class _Tokens:
    """A vocabulary as llguidance reads one."""

    def __init__(self, tokenizer: Tokenizer, markup: frozenset[int]) -> None:
        vocabulary = tokenizer.vocabulary
        special = {n for n in vocabulary.added.values() if vocabulary.is_control(n)} - markup
        special |= vocabulary.end_tokens
        self.eos_token_id = min(vocabulary.end_tokens, default=0)
        self.bos_token_id = vocabulary.start
        self.tokens = [vocabulary.piece(token) for token in range(len(vocabulary))]
        self.special_token_ids = sorted(special)
        self._tokenizer = tokenizer
        self._bytes = {piece[0]: n for n, piece in enumerate(self.tokens) if len(piece) == 1}
        tags = (tag for tag, token in vocabulary.added.items() if token not in special)
        self._tags = re.compile(f"({any_of(tags).pattern})")

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first, to learn that text is wanted")
        # Text that a grammar forces must come in the tokens that the model would write.
        added, tokens = self._tokenizer.vocabulary.added, []
        for n, part in enumerate(self._tags.split(text)):
            tokens += [added[part]] if n % 2 else self._exactly(part)
        return tokens

    def _exactly(self, text: str) -> list[int]:
        """A tokenizer may normalize a text, and a grammar would then refuse its own tokens."""
        tokens, data = self._tokenizer.encode_plain(text, space_prefix=False), text.encode()
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]


def token_index(tokenizer: Tokenizer, markup: frozenset[int]) -> llguidance.LLTokenizer:
    """The control tokens in `markup` match their own text, and no others match any.

    The parser sees only text. So a grammar must treat a marker alike however it is spelt.
    """
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(tokenizer, markup)))


class Thought:
    """Follows a reply's thinking, to close it for a model that would end its turn inside it."""

    def __init__(self, tags: Tags, closing_tokens: list[int]) -> None:
        self.opening, self._closing = tags.opening.encode(), tags.closing.encode()
        self._closing_tokens = closing_tokens
        self._due: list[int] = []
        self._tail = b""
        self.is_over = False

    def next_token(self, wants_to_end: bool) -> int | None:
        if wants_to_end and not self._due:
            self._due = list(self._closing_tokens)
        return self._due[0] if self._due else None

    def add(self, piece: bytes) -> None:
        del self._due[:1]
        self._tail = self._tail[-len(self._closing) :] + piece
        self.is_over = self.is_over or self._closing in self._tail


class Grammar:
    """Allows what any of its matchers allows. `thought` is what `after_thinking` begins with.

    With `ends_early`, the reply ends where it may and the model wants what it may not have.
    """

    binds = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        at_once: list[llguidance.LLMatcher],
        after_thinking: list[llguidance.LLMatcher],
        thought: Thought | None,
        ends_early: bool,
    ) -> None:
        self._vocabulary, self._ends = vocabulary, sorted(vocabulary.end_tokens)
        self._matchers, self._undecided, self._thought = at_once, after_thinking, thought
        self._at_once, self._ends_early = at_once, ends_early
        self._masks: list[bytes] = []
        self._ceilings: Floats = np.empty(0, np.float32)

    def mask(self, logits: Floats) -> None:
        if self._undecided:
            self._decide(int(logits.argmax()))
        masks = [matcher.compute_bitmask() for matcher in self._matchers]
        self._check()
        # Inside a string or a thought, the mask seldom changes.
        if masks != self._masks:
            self._masks, self._ceilings = masks, self._ceilings_of(masks, len(logits))
        forced = self._forced_token(logits)
        np.minimum(logits, self._ceilings, out=logits)
        if forced is not None and self._ceilings[forced] > 0:
            logits[:] = -np.inf
            logits[forced] = 0

    def advance(self, token: int) -> None:
        allowing = (mask[token // 8] >> token % 8 & 1 for mask in self._masks)
        self._matchers = [m for m, allows in zip(self._matchers, allowing, strict=True) if allows]
        for matcher in self._matchers:
            matcher.consume_token(token)
        self._check()
        if self._thought:
            self._thought.add(self._vocabulary.piece(token))

    def _forced_token(self, logits: Floats) -> int | None:
        if self._thought and not self._thought.is_over and self._matchers[0] not in self._at_once:
            # Merely kept from ending its turn, a model could think on for ever.
            return self._thought.next_token(int(logits.argmax()) in self._vocabulary.end_tokens)
        if self._ends_early and self._ends and self._ceilings[self._ends[0]] > 0:
            return self._ends[0] if self._ceilings[logits.argmax()] < 0 else None
        return None

    def _decide(self, likeliest: int) -> None:
        """Chooses between thought and answer, so that the grammar pushes no model to think."""
        assert self._thought
        piece, opening = self._vocabulary.piece(likeliest).strip(), self._thought.opening
        if piece.startswith(opening) or not self._matchers:
            self._matchers = self._undecided
        elif piece and opening.startswith(piece):
            self._matchers = self._matchers + self._undecided
        self._undecided = []

    def _ceilings_of(self, masks: list[bytes], count: int) -> Floats:
        # A model's output may be padded beyond its vocabulary.
        bits = np.zeros(max(len(masks[0]), count // 8 + 1), np.uint8)
        for mask in masks:
            bits[: len(mask)] |= np.frombuffer(mask, np.uint8)
        ceilings: Floats = _CEILINGS.take(bits, axis=0).reshape(-1)[:count]
        # The matchers know only the first of the tokens that end a reply.
        ceilings[self._ends] = ceilings[self._ends[:1]]
        return ceilings

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                problem = matcher.get_error().splitlines()[0]
                problem = "no text fits it" if problem.startswith("NoExtension") else problem
                raise RequestError(f"the format could not be enforced ({problem}); simplify it")

"""Text to tokens and back."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from wherry.errors import RequestError, TooLargeError, check_length
from wherry.system import cancellation
from wherry.text.encoders import build_encoder, pre_tokenizer
from wherry.text.vocabulary import SPACE_MARK, Vocabulary, byte_alphabet
from wherry.weights.metadata import Metadata

# The library takes about 200 bytes for each character that it is given at once.
SLICE_CHARACTERS, MAX_UNBROKEN_CHARACTERS = 1 << 16, 2_000_000
_WORD_END = re.compile(r"\w(?= )")
_SPACE = re.compile(r"\s*", re.ASCII)
_AFTER_A_WORD = re.compile(rb"[\w\x80-\xff] ")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts at the earliest place, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _escape(character: str) -> str:
    code = ord(character)
    return f"\\x{code:02x}" if code < 0x100 else f"\\U{code:08x}"


class Tokenizer:
    def __init__(
        self, metadata: Metadata, rows: int | None = None, cache_folder: Path | None = None
    ) -> None:
        self.vocabulary = vocabulary = Vocabulary(metadata, rows)
        settings, model = vocabulary.settings, vocabulary.model
        self._encoder = build_encoder(vocabulary, cache_folder)
        self._added = any_of(vocabulary.added)
        self._added_ids = frozenset(vocabulary.added.values())
        self._lstrip, self._rstrip = map(vocabulary.swallowing, ("lstrip", "rstrip"))
        # Metaspace's "first" and "always" add no space where there is one.
        self._prefix_scheme = settings.text("space_prefix_scheme", "")
        self._space_prefix = model == "llama" and settings.flag(
            "add_space_prefix", not vocabulary.architecture.startswith("gemma")
        )
        usually_starts = model != "gpt2" or pre_tokenizer(vocabulary).adds_start
        adds_start = model == "bert" or settings.flag("add_bos_token", usually_starts)
        # Some files of Gemma 4 say otherwise, and it answers badly without.
        adds_start = adds_start or vocabulary.lists_merges
        adds_end = model == "bert" or settings.flag("add_eos_token", model == "t5")
        self.opening = [vocabulary.start] if adds_start and vocabulary.start is not None else []
        self.closing = [vocabulary.end] if adds_end and vocabulary.end is not None else []
        # RoBERTa's frame has two end tokens between the texts of a pair, and BERT's has one.
        is_robertas = self.opening and vocabulary.tokens[self.opening[0]] == "<s>"
        self.separator = self.closing * (2 if is_robertas else 1)
        self._unspellable = frozenset(
            byte
            for byte, character in enumerate(byte_alphabet() if model == "gpt2" else [])
            if self._encoder.token_to_id(character) is None
        )

    def encode_plain(self, text: str, *, space_prefix: bool = True) -> list[int]:
        """Encodes with no control tokens.

        A character that the vocabulary cannot spell is an escape.
        """
        check_length(len(text))
        tokens: list[int] = []
        has_space = self._prefix_scheme and text.startswith((" ", SPACE_MARK))
        needs_space = text and space_prefix and self._space_prefix and not has_space
        for part in self._slices(" " + text if needs_space else text):
            cancellation.check()
            if self._lacks(part):
                part = "".join(_escape(c) if self._lacks(c) else c for c in part)
            # The batch call releases the GIL, so a long prompt does not hold up other streams.
            tokens += self._encoder.encode_batch_fast([part], add_special_tokens=False)[0].ids
        return tokens

    def encode(self, text: str, marker: str = "") -> list[int]:
        """Added tokens are recognized, unless `marker` breaks them up. It is then removed."""
        return self._encode(text, self._added, marker)

    def encode_document(self, text: str) -> list[int]:
        """Added tokens are recognized, but for control tokens."""
        return self._encode(text, self._user_defined, "")

    def with_start(self, tokens: list[int]) -> list[int]:
        """The tokens after the start token, if the model wants one, and only once."""
        return tokens if tokens[: len(self.opening)] == self.opening else self.opening + tokens

    def decode(self, tokens: list[int]) -> str:
        self.check(tokens)
        pieces, starts_text = [], True
        for token in tokens:
            piece = self.vocabulary.piece(token)
            is_padded = starts_text and (
                self._space_prefix or self.vocabulary.model in ("bert", "t5")
            )
            pieces.append(piece.removeprefix(b" ") if is_padded else piece)
            starts_text = token in self._added_ids
        return b"".join(pieces).decode(errors="replace")

    def check(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < len(self.vocabulary):
                raise RequestError(
                    f"{token} is not a token of this model, whose ids run from 0 to "
                    f"{len(self.vocabulary) - 1}"
                )

    def _lacks(self, text: str) -> bool:
        """True if the text has a byte without a token, which the encoder would leave out."""
        return bool(self._unspellable) and not self._unspellable.isdisjoint(text.encode())

    def _slices(self, text: str) -> Iterator[str]:
        """The slices end where no token can go on, so they have the same tokens as the whole."""
        start = 0
        while start < len(text):
            found = _WORD_END.search(text, start + SLICE_CHARACTERS)
            end = found.end() if found and self._keeps_words_apart else len(text)
            if end - start > MAX_UNBROKEN_CHARACTERS:
                raise TooLargeError(
                    f"the text runs for over {MAX_UNBROKEN_CHARACTERS:,} characters without "
                    "a break between words; send less"
                )
            yield text[start:end]
            start = end

    @cached_property
    def _keeps_words_apart(self) -> bool:
        """True if no token spans two words. Only SentencePiece joins whatever it has."""
        pieces = map(self.vocabulary.piece, range(len(self.vocabulary)))
        return self.vocabulary.model != "llama" or not any(map(_AFTER_A_WORD.search, pieces))

    @cached_property
    def _user_defined(self) -> re.Pattern[str]:
        vocabulary = self.vocabulary
        return any_of(text for text, n in vocabulary.added.items() if not vocabulary.is_control(n))

    def _encode(self, text: str, added: re.Pattern[str], marker: str) -> list[int]:
        check_length(len(text))
        tokens: list[int] = []

        def add_plain(part: str) -> None:
            has_prefix = not tokens or self._prefix_scheme != "first"
            tokens.extend(self.encode_plain(part.replace(marker, ""), space_prefix=has_prefix))

        start = 0
        while match := added.search(text, start):
            token, before = self.vocabulary.added[match[0]], text[start : match.start()]
            add_plain(before.rstrip() if token in self._lstrip else before)
            tokens.append(token)
            space = _SPACE.match(text, match.end()) if token in self._rstrip else None
            start = (space or match).end()
        add_plain(text[start:])
        return tokens

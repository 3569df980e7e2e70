"""Tokenizes a prompt that has pictures: each mark becomes a frame of text around runs of rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

from wherry.protocol.pictures import split_at
from wherry.protocol.sequence_input import PictureRows, PictureSpan
from wherry.text.tokenizer import Tokenizer


class Framed(NamedTuple):
    # Texts, and between them the lengths of the runs of its rows.
    parts: list[str | int]
    digest: str
    source: PictureRows
    grid: tuple[int, int] | None


@dataclass(frozen=True)
class PromptPictures:
    by_mark: dict[str, Framed] = field(default_factory=dict)
    # What a template writes for a picture, and the token that stands for a row.
    placeholder: str = ""
    token: str = ""
    is_bidirectional: bool = False
    warnings: tuple[str, ...] = ()

    def shown(self, text: str) -> str:
        return self.placeholder.join(split_at(self.by_mark, text)[::2])

    def encode(
        self, tokenizer: Tokenizer, text: str, marker: str, before: list[int]
    ) -> tuple[list[int], tuple[PictureSpan, ...]]:
        """The tokens go on from `before`. A frame is tokenized together with the text beside it."""
        pending, *rest = split_at(self.by_mark, text)
        tokens, spans = list[int](), []
        row = tokenizer.vocabulary.added.get(self.token, 0)

        def add(text: str) -> None:
            own = tokenizer.encode(text, marker)
            if not tokens:
                own = tokenizer.with_start(own)
                own = tokenizer.with_start(before + own[len(tokenizer.opening) :])
            tokens.extend(own)

        def length(frame: str | int) -> int:
            return len(tokenizer.encode(frame.strip())) if isinstance(frame, str) else 0

        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            (parts, digest, source, grid), places = self.by_mark[mark], []
            for part in parts:
                if isinstance(part, str):
                    pending += part
                else:
                    add(pending)
                    places.append(range(len(tokens), len(tokens) + part))
                    tokens += [row] * part
                    pending = ""
            start, end = places[0].start - length(parts[0]), len(tokens) + length(parts[-1])
            runs = tuple(range(place.start - start, place.stop - start) for place in places)
            spans.append(
                PictureSpan(start, end - start, digest, runs, source, grid, self.is_bidirectional)
            )
            pending += following
        add(pending)
        return tokens, tuple(spans)

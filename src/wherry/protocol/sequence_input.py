"""A sequence's input, as it passes from the prompt to the engine and its caches."""

from dataclasses import dataclass, field, replace
from typing import Self

from wherry.protocol.messages import CacheScope


@dataclass(frozen=True, eq=False)
class SequenceInput:
    """Tokens, and all else that decides their keys and values. A reply is appended to it."""

    tokens: list[int]
    scope: CacheScope = field(default_factory=CacheScope)
    # The index of the first token of type 1, which begins the second text of a reranker's pair.
    token_type_split: int | None = None

    @property
    def keys(self) -> list[int]:
        """What the prefix caches match, one for each token."""
        return self.tokens

    def append(self, token: int) -> None:
        self.tokens.append(token)

    def copy(self) -> Self:
        return replace(self, tokens=list(self.tokens))

    def cut(self, start: int, end: int) -> Self:
        """A copy without the tokens from `start` to `end`."""
        return replace(self, tokens=self.tokens[:start] + self.tokens[end:])

"""The prefix cache: a tree of token spans, each with the pages that were computed for it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from wherry.engine.pool import Page
from wherry.step import PAGE_TOKENS, CacheGroup, FullHistory, RecurrentState, Retention
from wherry.units import ceil_div


class Span:
    """A page's worth of tokens after its parent's. A sequence's last span may be shorter."""

    __slots__ = ("__weakref__", "children", "depth", "digest", "pages", "parent", "tips", "tokens")

    def __init__(self, tokens: tuple[int, ...] = (), parent: "Span | None" = None) -> None:
        self.tokens, self.parent = tokens, parent
        self.children: dict[tuple[int, ...], Span] = {}
        # By group. A recurrent group's page holds the state after the span's last token.
        self.pages: dict[int, Page] = {}
        # How many running sequences will add their next span to this one.
        self.tips = 0
        # Set by an archive, if there is one: the span's name there, and how many lead up to it.
        self.digest, self.depth = b"", 0

    def child(self, tokens: Sequence[int]) -> "Span":
        key = tuple(tokens)
        if key not in self.children:
            self.children[key] = Span(key, self)
        return self.children[key]

    def offer(self, page: Page) -> Page:
        """List `page` here, unless its like is listed already. Returns the one that is listed."""
        if page.group not in self.pages:
            self.pages[page.group] = page
            page.unlist = partial(self._unlist, page.group)
        return self.pages[page.group]

    def prune(self) -> None:
        """Drop this span and those above it, as far as they lead to no page."""
        span = self
        while span.parent and not (span.pages or span.children or span.tips):
            if span.parent.children.get(span.tokens) is span:
                del span.parent.children[span.tokens]
            span = span.parent

    def _unlist(self, group: int) -> None:
        del self.pages[group]
        self.prune()


class Hit(NamedTuple):
    """The first `tokens` tokens are cached, in `spans`. The last span may match only in part."""

    tokens: int
    spans: list[Span]


def first_page(retention: Retention, tokens: int) -> int:
    """The earliest page that is needed to go on after `tokens` tokens."""
    if isinstance(retention, FullHistory):
        return 0
    if isinstance(retention, RecurrentState):
        return max(0, ceil_div(tokens, PAGE_TOKENS) - 1)
    return retention.first_page(tokens)


def longest_hit(
    root: Span, groups: Sequence[CacheGroup], tokens: Sequence[int], whole_pages: bool
) -> Hit:
    """The longest prefix from which every group can go on."""
    whole = [n for n, group in enumerate(groups) if isinstance(group.retention, FullHistory)]
    path = [root]
    while len(path) * PAGE_TOKENS <= len(tokens):
        end = len(path) * PAGE_TOKENS
        span = path[-1].children.get(tuple(tokens[end - PAGE_TOKENS : end]))
        if span is None or any(group not in span.pages for group in whole):
            break
        path.append(span)
    hits = _candidates(path, tokens[: (len(path) - 1) * PAGE_TOKENS] if whole_pages else tokens)
    return next((hit for hit in hits if _holds(hit, groups)), Hit(0, []))


def _candidates(path: list[Span], tokens: Sequence[int]) -> Iterator[Hit]:
    start = (len(path) - 1) * PAGE_TOKENS
    rest = tokens[start : start + PAGE_TOKENS]
    shared = [(common_length(key, rest), span) for key, span in path[-1].children.items()]
    for length, span in sorted(shared, key=lambda pair: -pair[0]):
        if length:
            yield Hit(start + length, [*path[1:], span])
    for depth in range(len(path) - 1, 0, -1):
        yield Hit(depth * PAGE_TOKENS, path[1 : depth + 1])


def _holds(hit: Hit, groups: Sequence[CacheGroup]) -> bool:
    ends_with_span = (hit.tokens - 1) % PAGE_TOKENS + 1 == len(hit.spans[-1].tokens)
    return all(
        (ends_with_span or not isinstance(group.retention, RecurrentState))
        and all(n in span.pages for span in hit.spans[first_page(group.retention, hit.tokens) :])
        for n, group in enumerate(groups)
    )


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(a), len(b)))

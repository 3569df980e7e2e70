"""The prefix cache: a tree of token nodes, each with the pages that were computed for it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wherry.engine.cache.pool import Page
from wherry.protocol.step import PAGE_TOKENS, CacheGroup, CacheKind, FullHistory, RecurrentState
from wherry.units import ceil_div


class PrefixNode:
    """A page's worth of tokens after its parent's. A sequence's last node may be shorter."""

    __slots__ = (
        "__weakref__",
        "children",
        "depth",
        "digest",
        "keys",
        "open_sequences",
        "pages",
        "parent",
        "scores",
    )

    def __init__(self, keys: tuple[int, ...] = (), parent: "PrefixNode | None" = None) -> None:
        self.keys, self.parent = keys, parent
        self.children: dict[tuple[int, ...], PrefixNode] = {}
        # By group. A recurrent group's page holds the state after the node's last token.
        self.pages: dict[int, Page] = {}
        # How many running sequences will add their next node to this one.
        self.open_sequences = 0
        # Set by the disk cache, if there is one: the node's name there, and how many lead up to it.
        self.digest, self.depth = b"", 0
        # Its tokens' rows of `PromptScores`, if a request has asked for those.
        self.scores: NDArray[np.void] | None = None

    def child(self, keys: Sequence[int]) -> "PrefixNode":
        own = tuple(keys)
        if own not in self.children:
            self.children[own] = PrefixNode(own, self)
        return self.children[own]

    def offer(self, page: Page) -> Page:
        """Lists `page` here, unless its like is listed already. Returns the one that is listed."""
        if page.group not in self.pages:
            self.pages[page.group] = page
            page.unlist = partial(self._unlist, page.group)
        return self.pages[page.group]

    def prune(self) -> None:
        """Drops this node and those above it, as far as they lead to no page."""
        node = self
        while node.parent and not (node.pages or node.children or node.open_sequences):
            if node.parent.children.get(node.keys) is node:
                del node.parent.children[node.keys]
            node = node.parent

    def _unlist(self, group: int) -> None:
        del self.pages[group]
        self.prune()


class Hit(NamedTuple):
    """The first `tokens` tokens are cached, in `nodes`. The last node may match only in part."""

    tokens: int
    nodes: list[PrefixNode]


def first_page(kind: CacheKind, tokens: int) -> int:
    """The earliest page that is needed to go on after `tokens` tokens."""
    if isinstance(kind, FullHistory):
        return 0
    if isinstance(kind, RecurrentState):
        return max(0, ceil_div(tokens, PAGE_TOKENS) - 1)
    return kind.first_page(tokens)


def matching_path(
    root: PrefixNode, groups: Sequence[CacheGroup], keys: Sequence[int]
) -> list[PrefixNode]:
    """The root, and the nodes of the whole pages with which the keys begin."""
    whole = [n for n, group in enumerate(groups) if isinstance(group.kind, FullHistory)]
    path = [root]
    while len(path) * PAGE_TOKENS <= len(keys):
        end = len(path) * PAGE_TOKENS
        node = path[-1].children.get(tuple(keys[end - PAGE_TOKENS : end]))
        if node is None or any(group not in node.pages for group in whole):
            break
        path.append(node)
    return path


def longest_hit(
    root: PrefixNode, groups: Sequence[CacheGroup], keys: Sequence[int], whole_pages: bool
) -> Hit:
    """The longest prefix from which every group can go on."""
    path = matching_path(root, groups, keys)
    hits = _candidates(path, keys[: (len(path) - 1) * PAGE_TOKENS] if whole_pages else keys)
    return next((hit for hit in hits if _holds(hit, groups)), Hit(0, []))


def _candidates(path: list[PrefixNode], keys: Sequence[int]) -> Iterator[Hit]:
    start = (len(path) - 1) * PAGE_TOKENS
    rest = keys[start : start + PAGE_TOKENS]
    shared = [(common_length(own, rest), node) for own, node in path[-1].children.items()]
    for length, node in sorted(shared, key=lambda pair: -pair[0]):
        if length:
            yield Hit(start + length, [*path[1:], node])
    for depth in range(len(path) - 1, 0, -1):
        yield Hit(depth * PAGE_TOKENS, path[1 : depth + 1])


def _holds(hit: Hit, groups: Sequence[CacheGroup]) -> bool:
    ends_with_node = (hit.tokens - 1) % PAGE_TOKENS + 1 == len(hit.nodes[-1].keys)
    return all(
        (ends_with_node or not isinstance(group.kind, RecurrentState))
        and all(n in node.pages for node in hit.nodes[first_page(group.kind, hit.tokens) :])
        for n, group in enumerate(groups)
    )


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(a), len(b)))

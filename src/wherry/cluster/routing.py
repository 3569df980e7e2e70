"""Chooses a replica, by what it has read before and by its load. It has no clock and no network."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from wherry.protocol.messages import Job, Request

# The server has no tokenizer, so prompts are compared as text, in blocks of this many characters.
_BLOCK = 256
# For each replica: an estimate of its cache, which costs only a worse choice if it is wrong.
_REMEMBERED_BLOCKS = 50_000
# How many more open requests a replica may have than another, and still be chosen: if it has
# read the whole prompt, and if it holds the conversation that the prompt continues. The first is
# low, so that a system prompt that everyone shares spreads to every replica.
_PREFIX_WORTH, _CONVERSATION_WORTH = 2, 8


class Block(NamedTuple):
    # Of all the text so far.
    key: int
    end: int


def blocks_of(weights: Hashable, job: Job | None) -> list[Block]:
    """A job's text in blocks. A job that leaves nothing in a cache has none."""
    if not isinstance(job, Request) or job.render_only:
        return []
    key, end, blocks = hash((weights, job.cache_scope)), 0, []
    for text in _texts(job):
        for start in range(0, len(text), _BLOCK):
            piece = text[start : start + _BLOCK]
            key, end = hash((key, piece)), end + len(piece)
            blocks.append(Block(key, end))
    return blocks


def _texts(request: Request) -> Iterator[str]:
    if request.context:
        yield str(request.context)
    if request.tools:
        yield msgspec.json.encode(request.tools).decode()
    # Clients do not all send thinking and calls back as they got them, so those are left out.
    yield from (f"{message.role} {message.content}" for message in request.messages)
    yield request.raw or ""


class _Match(NamedTuple):
    # How much of the prompt was read before, and how much as the whole of a shorter prompt.
    read: int = 0
    continued: int = 0


class Router:
    def __init__(self, replicas: int) -> None:
        # Whether a prompt ended with the block, the least recently used first.
        self._read = [OrderedDict[int, bool]() for _ in range(replicas)]
        self._turns = itertools.count(1)
        self._last_turn = [0] * replicas

    def choose(self, blocks: list[Block], loads: Mapping[int, int]) -> int:
        """`loads` gives the open requests of each replica that may be chosen."""
        matches = {replica: self._match(replica, blocks) for replica in loads}
        longest = max(match.continued for match in matches.values())

        def cost(replica: int) -> tuple[int, int]:
            match = matches[replica]
            if longest and match.continued == longest:
                worth = _CONVERSATION_WORTH
            else:
                worth = round(_PREFIX_WORTH * match.read / blocks[-1].end) if blocks else 0
            return loads[replica] - worth, self._last_turn[replica]

        chosen = min(loads, key=cost)
        self._last_turn[chosen] = next(self._turns)
        self.remember(chosen, blocks)
        return chosen

    def remember(self, replica: int, blocks: list[Block]) -> None:
        read = self._read[replica]
        # From the end, so that a prompt's start is the last of it to be forgotten.
        for block in reversed(blocks):
            read[block.key] = read.pop(block.key, False) or block is blocks[-1]
        while len(read) > _REMEMBERED_BLOCKS:
            read.popitem(last=False)

    def forget(self, replica: int) -> None:
        self._read[replica].clear()

    def _match(self, replica: int, blocks: list[Block]) -> _Match:
        read, match = self._read[replica], _Match()
        for block in itertools.takewhile(lambda block: block.key in read, blocks):
            is_continued = read[block.key] and block is not blocks[-1]
            match = _Match(block.end, block.end if is_continued else match.continued)
        return match

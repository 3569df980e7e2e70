"""Random traffic for an engine, whose books are audited after every step."""

import math
from collections import Counter

from wherry.engine.engine import Engine
from wherry.engine.sequence import Sequence, SequenceGroup
from wherry.protocol.cache_budget import CacheGrant
from wherry.protocol.messages import CacheScope
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import whole_row


class Follower(Sequence):
    """Goes on with tokens that were chosen beforehand, and keeps each output."""

    def __init__(self, script, start, drafts=0, scope=None):
        super().__init__(SequenceInput(script[:start], scope or CacheScope()))
        self.script, self.outputs, self.checkpoints = script, {}, {start - 1}
        self._drafts, self._events = drafts, Counter()

    @property
    def max_draft_tokens(self):
        return min(self._drafts, len(self.script) - len(self.tokens))

    def accept(self, rows, drafts):
        for row, draft in zip(rows, [*drafts, None], strict=True):
            self.outputs[len(self.tokens)] = whole_row(row).copy()
            if len(self.tokens) == len(self.script):
                return None
            self.input.append(self.script[len(self.tokens)])
            self._events["accepted"] += self.tokens[-1] == draft
            if self.tokens[-1] != draft:
                self._events["rejected"] += draft is not None
                break
        return self.input

    def events(self):
        return self._events + Counter(hits=self.cached_tokens, preemptions=self.preemptions)

    def fail(self, error):
        raise error


def audit(scheduler):
    pool, groups = scheduler.cache.pool, scheduler.cache.groups
    holders = Counter(p for s in scheduler.running for table in s.block_tables for p in table.pages)
    free = [page for pages in pool.free for page in pages]
    everything = [*holders, *pool.cached, *free]
    assert len({(page.group, page.number) for page in everything}) == len(everything)
    assert all(page.holders == holders[page] for page in everything)
    assert pool.held_bytes == sum(groups[page.group].page_bytes for page in holders)
    assert (
        pool.budget >= pool.committed_bytes == sum(groups[p.group].page_bytes for p in everything)
    )
    listed, nodes = set(), list(scheduler.cache.roots.values())
    while nodes:
        node = nodes.pop()
        listed |= set(node.pages.values())
        nodes += node.children.values()
    assert listed == set(pool.cached) | {page for page in holders if page.unlist}


class StepClock:
    """Time passes only in a back end's steps, so that every run is the same.

    `balance` tokens take as long to compute as the weights take to read.
    """

    def __init__(self, backend, balance):
        self.now, self.steps, submit = 1, [], backend.submit

        def timed_submit(step):
            self.steps.append(sum(len(chunk.tokens) for chunk in step.chunks))
            self.now += round(1e6 * math.cbrt(balance**3 + self.steps[-1] ** 3))
            submit(step)

        backend.submit = timed_submit

    def __call__(self):
        return self.now


def engine_on(backend, scheduler, balance=12, **parts):
    return Engine(backend, scheduler, clock=StepClock(backend, balance), **parts)


def traffic(
    engine,
    chance,
    scripts,
    cancels=0.0,
    pauses=0.0,
    longest_reply=10**6,
    scopes=(),
    budgets=(),
    requests=0,
):
    """Runs each script from a random point on. Returns the sequences that were not cancelled.

    The cache keeps changing among the `budgets`. With `requests`, that many share the scripts.
    """
    coming = [
        Follower(
            script,
            chance.randint(max(1, len(script) - longest_reply), len(script)),
            9,
            chance.choice(scopes or [None]),
        )
        for script in scripts
    ]
    kept, scheduler = list(coming), engine.scheduler
    groups = [SequenceGroup(str(n), chance.choice([0, 0, 1, -1])) for n in range(requests)]
    for sequence in coming if requests else ():
        sequence.group = chance.choice(groups)
    for _ in range(20_000):
        while coming and (chance.random() < 0.3 or not engine.has_work):
            scheduler.add(coming.pop())
        for sequence in [s for s in kept if s in scheduler.paused and chance.random() < 0.2]:
            scheduler.resume(sequence)
        if not engine.has_work:
            if scheduler.paused:
                continue
            assert scheduler.cache.pool.held_bytes == 0
            assert all(len(sequence.script) in sequence.outputs for sequence in kept)
            return kept
        if not engine.step() or (budgets and chance.random() < 0.1):
            engine.resize_cache(CacheGrant(chance.choice(budgets), max(budgets)))
        if engine.has_work and chance.random() < cancels:
            kept.remove(victim := chance.choice([*scheduler.running, *scheduler.waiting]))
            scheduler.remove(victim)
        if pauses and chance.random() < pauses:
            scheduler.pause(chance.choice(kept))
        audit(scheduler)
    raise AssertionError("the sequences never finished")


def related_scripts(chance, count, longest):
    scripts = [[]]
    for _ in range(count):
        parent, length = chance.choice(scripts), chance.randint(1, longest)
        shared = parent[: chance.choice([len(parent), chance.randint(0, len(parent))])]
        # Phrases come again, so that there is something to draft token.
        phrases = [chance.choices(range(200), k=chance.randint(3, 12)) for _ in range(5)]
        fresh = [token for phrase in chance.choices(phrases, k=longest) for token in phrase]
        scripts.append((shared + fresh)[:length])
    return scripts[1:]

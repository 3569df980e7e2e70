import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wherry.cluster import routing
from wherry.cluster.routing import Router, blocks_of
from wherry.cluster.shares import Resources, most_on, share_out
from wherry.errors import WherryError
from wherry.protocol.messages import EmbedRequest, Message, Request

from support.server import free_port, run_cli

IDLE = {0: 0, 1: 0, 2: 0}


def chat(*texts, weights="w"):
    return blocks_of(weights, Request(messages=tuple(Message("user", text) for text in texts)))


def test_interleaved_conversations_each_stay_where_they_began():
    chance, router = random.Random(0), Router(3)
    histories = [["rules " * 500, f"task {number}"] for number in range(12)]
    homes = {}
    for _ in range(300):
        history = histories[number := chance.randrange(12)]
        chosen = router.choose(chat(*history), {replica: chance.randrange(6) for replica in IDLE})
        assert homes.setdefault(number, chosen) == chosen
        history += ["reply " * chance.randrange(99), f"more {chance.random()}"]
    assert len(set(homes.values())) > 1


def test_a_conversation_leaves_a_swamped_or_lost_replica_and_then_stays_away():
    router = Router(3)
    first = router.choose(chat("a"), IDLE)
    second = router.choose(chat("a", "b"), IDLE | {first: 20})
    assert second != first and router.choose(chat("a", "b", "c"), IDLE) == second
    router.forget(second)
    assert router.choose(chat("a", "b", "c", "d"), IDLE) == first


def test_a_long_shared_start_draws_requests_only_while_the_loads_are_near():
    router, document = Router(3), "word " * 5000
    home = router.choose(chat(document + "why?"), IDLE)
    assert router.choose(chat(document + "how?"), IDLE | {home: 1}) == home
    assert router.choose(chat(document + "how?", weights="other"), IDLE | {home: 1}) != home
    assert router.choose(chat(document + "who?"), IDLE | {home: 3}) != home


@pytest.mark.parametrize(
    "blocks", [chat("rules " * 500, "hi"), blocks_of("w", EmbedRequest(["a"]))]
)
def test_a_burst_of_like_requests_is_spread(blocks):
    router, loads = Router(3), Counter(IDLE)
    for _ in range(30):
        loads[router.choose(blocks, loads)] += 1
    assert list(loads.values()) == [10, 10, 10]


def test_old_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED_BLOCKS", 10)
    router = Router(2)
    for text in ("old", *"0123456789"):
        router.remember(0, chat(text))
    assert router.choose(chat("9", "more"), {0: 1, 1: 0}) == 0
    assert router.choose(chat("old", "more"), {0: 1, 1: 0}) == 1


@pytest.mark.parametrize(
    ("nodes", "asked", "replicas", "share"),
    [
        ([(8, 0), (8, 0), (0, 0)], None, 2, (8, 0)),
        ([(16, 0), (6, 0)], 3, 3, (6, 0)),
        ([(2, 0)], 3, 3, (0.6666, 0)),
        ([(32, 4), (4, 0)], None, 4, (8, 1)),
        ([(32, 4)], 2, 2, (16, 2)),
    ],
)
def test_shares(nodes, asked, replicas, share):
    assert share_out([Resources(*node) for node in nodes], asked) == (replicas, share)


@given(st.lists(st.tuples(st.integers(1, 96), st.integers(0, 8)), min_size=1), st.integers(1, 20))
def test_every_replica_finds_a_node(sizes, replicas):
    nodes = [Resources(*size) for size in sizes]
    if 0 < sum(node.gpus for node in nodes) < replicas:
        with pytest.raises(WherryError, match="lower --replicas"):
            share_out(nodes, replicas)
        return
    _, share = share_out(nodes, replicas)
    fitting = [node for node in nodes if node.cpus >= share.cpus and node.gpus >= share.gpus]
    assert share.cpus and sum(most_on(node, share, replicas) for node in fitting) >= replicas


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", "2"], "needs --ray"),
        (["--ray", f"127.0.0.1:{free_port()}"], "ray start --head"),
        (["--ray", "127.0.0.1"], "no host and port"),
        (["--ray", "ray://127.0.0.1:10001"], "cannot stream"),
    ],
)
def test_wrong_flags_are_explained(flags, words):
    done = run_cli("serve", *flags, env={"WHERRY_HOST": f"127.0.0.1:{free_port()}"})
    assert done.returncode == 1 and words in done.stderr.decode()

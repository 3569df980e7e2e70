import random
from itertools import pairwise
from pathlib import Path

import pytest

from wherry.engine.engine import Engine
from wherry.engine.scheduler import Scheduler
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.engine.spec.ngram import NgramIndex
from wherry.engine.spec.speculator import StepTime

from support.ggufs import random_llama
from support.stepping import cpu_backend, graph_of, roomy_capacity
from support.toys import FULL, ToyBackend, toy_scheduler
from support.traffic import Follower, StepClock


def run(scripts, start, balance=4, backend=None, scheduler=None, proposers=()):
    """Gives the steps and the tokens that it took. `balance` tokens cost as much as a step."""
    clock = StepClock(backend := backend or ToyBackend([FULL]), balance)
    engine = Engine(backend, scheduler or toy_scheduler(), proposers=proposers, clock=clock)
    # Long steps and short ones first, from which the engine learns what a token costs.
    lessons = [[Follower([n] * 66, 64)] for n in range(20)]
    for batch in (*lessons, [Follower(script, start, drafts=32) for script in scripts]):
        clock.steps.clear()
        for sequence in batch:
            engine.scheduler.add(sequence)
        while engine.has_work:
            engine.step()
    return len(clock.steps), sum(clock.steps) - start * len(scripts)


def test_a_copy_is_made_in_few_steps_and_picks_up_again_after_a_change():
    text = random.Random(0).choices(range(1000), k=300)
    steps, tokens = run([text + text[:150] + [7, 7, 7] + text[153:]], 300)
    assert steps < 80 and tokens < 340


def test_drafts_that_keep_failing_stop_being_made():
    # Each pair and triple has come before, and says nothing of what is next.
    steps, tokens = run([random.Random(1).choices(range(6), k=1200)], 200)
    assert tokens - steps < 100


def test_drafts_give_way_as_the_load_grows_unless_tokens_are_cheap():
    def script(seed):
        chance = random.Random(seed)
        text = chance.choices(range(1000), k=200)
        return text + [token if chance.random() < 0.9 else 0 for token in text]

    def wasted(count, balance):
        return run([script(n) for n in range(count)], 200, balance)[1] / count / 200 - 1

    assert 2 * wasted(8, 4) < wasted(1, 4) < wasted(8, 100)


def test_a_run_of_repeats_is_drafted_beyond_its_own_length():
    drafts = [draft.token for draft in NgramIndex([9, 1, 2, 3, 1, 2]).drafts()]
    assert drafts[:7] == [3, 1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(("reading", "per_token"), [(0.035, 0.012), (0.002, 0.00003)])
def test_the_time_of_a_step_is_learned(reading, per_token):
    learned = StepTime()
    for tokens in [192, 192, 40] + [1] * 10 + [192, 1, 9] * 5:
        learned.record(tokens, (reading**3 + (tokens * per_token) ** 3) ** (1 / 3))
    assert learned.of(1) == pytest.approx(reading, rel=0.25)
    assert learned.of(192) == pytest.approx(192 * per_token, rel=0.25)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_draft_model_is_used_as_far_as_it_is_right(is_right, tmp_path):
    graph = graph_of(random_llama(tmp_path / "m.gguf", width=64))
    capacity = roomy_capacity(graph)
    small, script = cpu_backend(graph, capacity, 1), random.Random(2).sample(range(260), 260)
    order = dict(pairwise(script))
    submit, collect, steps = small.submit, small.collect, []

    def knowing():
        rows = collect()
        for row, chunk in zip(rows, [c for c in steps[-1].chunks if c.outputs], strict=True):
            row[order.get(chunk.tokens[-1], 0) if is_right else 0] = 50
        return rows

    small.submit, small.collect = lambda step: steps.append(step) or submit(step), knowing
    # Its own steps take no time.
    drafter = DraftModelProposer(small, graph, capacity, 260, clock=lambda: 0)
    large = cpu_backend(graph, capacity, 1)
    taken, tokens = run([script], 20, 4, large, Scheduler.for_graph(graph, capacity), [drafter])
    large.close(), small.close()
    assert taken < 60 if is_right else (len(steps) < 60 and tokens < 260)
    # Drafting stops where verifying would, so hardly any of the small model's steps is wasted.
    assert not is_right or len(steps) < 1.1 * (tokens - taken)


REWRITE = "Repeat this list: " + ", ".join(f"item {n} is {c}" for n, c in enumerate("qwertyuiop"))
LIST = {"type": "array", "items": {"type": "string"}, "minItems": 9}


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({"temperature": 0, "repeat_penalty": 1, "stop": ["item 7"]}, None),
        ({"temperature": 0.6, "seed": 3}, None),
        ({"temperature": 0, "repeat_penalty": 1, "num_ctx": 120}, None),
        ({"temperature": 0, "repeat_penalty": 1}, LIST),
    ],
)
def test_replies_are_the_same_with_and_without(server, smol, smol_gguf, options, format):
    drafted = server.create(smol, "drafted", draft_files={"d.gguf": server.upload(smol_gguf)})
    asked = {"format": format, "logprobs": True, "top_logprobs": 2}
    replies = [
        server.generate(model, REWRITE, **asked, options=options | {"num_predict": 60} | more)
        for model, more in ((smol, {"draft_num_predict": 0}), (smol, {}), (drafted, {}))
    ]
    for key in ("response", "logprobs", "eval_count", "done_reason", "context"):
        assert replies[0][key] == replies[1][key] == replies[2][key]
    # How much is drafted goes by the clock, but a copy of the prompt always pays.
    assert "draft_count" not in replies[0]
    assert "stop" not in options or replies[1]["draft_accepted_count"]


def test_a_modelfiles_draft(server, tmp_path):
    small = random_llama(tmp_path / "small.gguf", width=64)
    large = server.create(random_llama(tmp_path / "large.gguf"))
    for draft in ("./small.gguf", server.create(small)):
        (tmp_path / "Modelfile").write_text(f"FROM {large}\nDRAFT {draft}\n")
        assert server.cli("create", "drafted2", "-f", tmp_path / "Modelfile").returncode == 0
        shown = server.ok("/api/show", model="drafted2")["modelfile"]
        path = next(line[6:] for line in shown.splitlines() if line.startswith("DRAFT "))
        assert Path(path).read_bytes() == small.read_bytes()
    assert "warnings" not in server.generate("drafted2", options={"num_predict": 9})
    other = {"model": "x", "from": large, "draft": server.scripted(*"abc"), "stream": False}
    assert "other tokens" in server.refusal("/api/create", **other)

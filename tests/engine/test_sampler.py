import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from wherry.engine.sampler import Draw, Sampler, best, draw_together
from wherry.errors import WherryError
from wherry.protocol.options import Options
from wherry.protocol.step import TopLogits

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "repeat_penalty": 1, "seed": 1}
LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
HISTORY = np.argsort(LOGITS)[[-1, -3, 0, -1]].tolist()


def draws(count, bias=None, **options):
    sampler = Sampler(Options(**PLAIN | options), bias or {})
    return [sampler.choose(LOGITS.copy(), HISTORY, position) for position in range(count)]


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"temperature": 0.6}, [("TemperatureLogitsWarper", 0.6)]),
        ({"top_k": 5}, [("TopKLogitsWarper", 5)]),
        ({"top_p": 0.7}, [("TopPLogitsWarper", 0.7)]),
        ({"min_p": 0.2}, [("MinPLogitsWarper", 0.2)]),
        ({"typical_p": 0.5}, [("TypicalLogitsWarper", 0.5)]),
        ({"repeat_penalty": 1.8}, [("RepetitionPenaltyLogitsProcessor", 1.8)]),
        (
            {"top_k": 12, "top_p": 0.8, "temperature": 3.0},
            [("TopKLogitsWarper", 12), ("TopPLogitsWarper", 0.8), ("TemperatureLogitsWarper", 3.0)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(options, stages):
    scores = torch.tensor(LOGITS[None])
    for name, value in stages:
        scores = getattr(transformers, name)(value)(torch.tensor([HISTORY]), scores)
    wanted = scores.softmax(-1)[0].numpy()
    found = np.bincount(draws(4000, **options), minlength=40) / 4000
    assert np.abs(found - wanted).max() < 0.025 and not found[wanted == 0].any()


def test_penalties_count_only_the_window():
    first, second = np.argsort(LOGITS)[[-1, -2]]
    gap = float(LOGITS[first] - LOGITS[second])
    assert draws(1, temperature=0, frequency_penalty=0.6 * gap) == [second]
    assert draws(1, temperature=0, frequency_penalty=0.6 * gap, repeat_last_n=2) == [first]
    assert draws(1, temperature=0, presence_penalty=0.6 * gap) == [first]
    assert draws(1, temperature=0, presence_penalty=9, repeat_last_n=0) == [first]


def test_seed_and_bias():
    assert draws(30, seed=0) == draws(30, seed=0) != draws(30, seed=2)
    assert draws(30, seed=-1) != draws(30, seed=-1)
    assert set(draws(30, {3: 100})) == {3}


@given(st.integers(0, 2**32), st.integers(1, 3000), st.integers(1, 600))
def test_best_is_a_stable_sort(seed, size, count):
    scores = np.random.default_rng(seed).integers(-300, 300, size).astype(np.float32)
    assert best(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()


def test_scores_that_are_no_numbers_are_an_error():
    with pytest.raises(WherryError, match="damaged"):
        Sampler(Options(), {}).choose(np.full(9, np.nan, np.float32), [1], 0)


@pytest.mark.parametrize(
    ("options", "bias", "is_enough"),
    [
        ({}, {}, True),
        ({"temperature": 0, "frequency_penalty": 0.5}, {}, True),
        ({"temperature": 5, "top_k": 60, "min_p": 0.01, "typical_p": 0.9}, {}, True),
        ({"temperature": 5, "top_k": 100, "presence_penalty": 9}, {}, False),
        ({"temperature": 5, "top_k": 0}, {}, False),
        ({"repeat_penalty": 0.1}, {}, False),
        ({}, {7: 5.0}, False),
    ],
)
def test_a_shortlist_gives_the_token_that_the_whole_row_would(options, bias, is_enough):
    random, fetched = np.random.default_rng(0), []
    sampler = Sampler(Options(seed=1, **options), bias)
    for position in range(100):
        row = random.normal(0, 2, 3000).round(1).astype(np.float32)
        top = best(row, 128)
        ids, history = np.sort(top), random.choice(best(row, 140), 64).tolist()
        listed = TopLogits(ids, row[ids], row[top[-1]], lambda r=row: fetched.append(1) or r.copy())
        assert sampler.choose(listed, history, position) == sampler.choose(row, history, position)
    assert (not fetched) == is_enough


def test_a_banned_token_is_never_chosen_from_a_row_or_a_shortlist():
    first, second = np.argsort(-LOGITS)[:2].tolist()
    sampler, ids = Sampler(Options(temperature=0), {}, [first]), np.sort(np.argsort(-LOGITS)[:4])
    shortlist = TopLogits(ids, LOGITS[ids], LOGITS[ids].min(), None)
    assert sampler.choose(LOGITS.copy(), [], 0) == sampler.choose(shortlist, [], 0) == second


def test_rows_that_are_drawn_together_give_what_each_whole_row_would():
    random, draws, wanted = np.random.default_rng(0), [], []
    knobs = {
        "temperature": [0, 1e-35, 0.3, 1, 5],
        "top_k": [0, 1, 5, 40, 100, 500],
        "top_p": [0, 0.3, 0.9, 1],
        "min_p": [0, 0.05, 1],
        "repeat_penalty": [1, 1, 1.3],
        "typical_p": [1, 1, 1, 1, 0.5],
    }
    for position in range(2000):
        options = {name: values[random.integers(len(values))] for name, values in knobs.items()}
        sampler = Sampler(Options(seed=position, **options), {})
        row = random.normal(0, 2, 3000).round(1 + position % 2).astype(np.float32)
        top, history = best(row, 128), random.choice(best(row, 140), 9).tolist()
        ids = np.sort(top)
        draws.append(Draw(sampler, TopLogits(ids, row[ids], row[top[-1]], None), history, position))
        wanted.append(sampler.choose(row, history, position))
    pairs = [(a, b) for a, b in zip(draw_together(draws), wanted, strict=True) if a is not None]
    assert len(pairs) > 1000 and all(a == b for a, b in pairs)

"""Placement, with described cards and the header of Llama 3.1 8B."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from random_model import SHAPES, random_file

from wherry.backends.needs import Needs
from wherry.backends.placement import HOST, Room, Wishes, place
from wherry.errors import NoRoomError, RequestError
from wherry.models import build_graph
from wherry.residency.budget import Budget
from wherry.weights.recipes import RECIPES

from support.cards import GIB, H100, RTX_3060


def needs_of(shape):
    return Needs.of(build_graph(random_file(SHAPES[shape], RECIPES["Q4_K_M"])), 64)


@pytest.fixture(scope="module")
def needs():
    return needs_of("llama3.1-8b")


def card(gigabytes, index=0):
    return replace(RTX_3060, index=index, free_bytes=int(gigabytes * 1e9))


def placed(needs, *cards, host=32 * GIB, **wishes):
    return place(needs, Room(host, cards), Wishes(**wishes), "llama")


def test_a_model_that_fits_is_all_on_the_card(needs):
    small, large = placed(needs, RTX_3060), placed(needs, H100)
    for placement in (small, large):
        assert placement.devices == (0,) * 32 and not placement.grants[HOST] and not placement.notes
    assert 8192 < small.limits.context < large.limits.context == 131072
    weights = small.card_bytes - small.limits.cache_bytes
    assert 4.92e9 < weights < 5.8e9
    assert placed(needs, RTX_3060, context=40_000).limits.context >= 40_000


def test_one_that_does_not_is_split_with_its_last_layers_on_the_card(needs):
    placement = placed(needs, card(4))
    count = placement.layers_on_cards
    assert 15 < count < 22 and placement.devices == (HOST,) * (32 - count) + (0,) * count
    assert placement.limits.context >= 8192 and f"{count} of the 32 layers" in placement.notes[0]
    assert placed(needs, card(4), context=32768).layers_on_cards < count
    assert "only 0 of the 32" in placed(needs, card(0.5)).notes[0]
    with pytest.raises(NoRoomError, match=r"needs 3.* only 2.0 GB"):
        placed(needs, card(4), host=2 * 10**9)


def test_several_cards_are_used_only_if_one_is_too_small(needs):
    assert set(placed(needs, card(4), card(9, 1)).devices) == {1}
    assert set(placed(needs, card(7), card(9, 1), main_card=0).devices) == {0}
    shared = placed(needs, card(5), card(5, 1), card(1, 2))
    assert set(shared.devices) == {0, 1} and 13 <= shared.devices.count(0) <= 19
    assert placed(needs, card(4), card(9, 1), main_card=0).devices[-1] == 0
    assert set(placed(needs, card(2.5), card(2.5, 1)).devices) == {HOST, 0, 1}
    with pytest.raises(RequestError, match=r"main_gpu cannot be 3; choose among 0 \(RTX 3060\)"):
        placed(needs, card(9), main_card=3)


def test_a_number_of_layers_is_obeyed_as_far_as_it_fits(needs):
    for asked, given in ((0, 0), (7, 7), (32, 32), (999, 32)):
        placement = placed(needs, RTX_3060, layers_on_cards=asked)
        assert placement.layers_on_cards == given and not placement.notes
    assert placed(needs, RTX_3060, layers_on_cards=0) == placed(needs)
    assert "layers fit" in placed(needs, card(4), layers_on_cards=999).notes[0]


def test_no_device_is_ever_granted_more_than_it_has(needs):
    chance, kinds = random.Random(0), set()
    for _ in range(150):
        cards = [card(chance.uniform(-1, 8), n) for n in range(chance.randint(0, 3))]
        context = chance.choice([None, 100, 20_000, 10**7])
        asked = chance.choice([None, None, chance.randint(0, 40)])
        host = chance.randint(7 * GIB, 20 * GIB)
        placement = placed(needs, *cards, host=host, context=context, layers_on_cards=asked)
        assert placement.host_bytes <= host and placement.limits.context >= 2048
        assert all(placement.grants.get(c.index, c.free_bytes) <= c.free_bytes for c in cards)
        kinds.add(frozenset(placement.devices))
    assert len(kinds) > 10


def test_a_model_on_the_card_makes_way_rather_than_force_a_split(needs, monkeypatch):
    class Tenant(SimpleNamespace):
        held_bytes, __hash__ = 0, object.__hash__

    monkeypatch.setenv("WHERRY_MEMORY", "64GB")
    on_card, on_host = Tenant(placement=placed(needs, card(11))), Tenant(placement=placed(needs))
    for size, wanted in ((11, [on_card]), (30, None)):
        budget = Budget([on_card, on_host], [card(size - on_card.placement.card_bytes / 1e9)])
        placement, rivals = budget.offer(needs, Wishes(), "llama")
        assert (placement, rivals) == (None, wanted) if wanted else placement.layers_on_cards == 32


def test_experts_are_the_first_to_stay_on_the_cpu():
    needs = needs_of("qwen3-30b-a3b")
    whole, half, least, tiny = (placed(needs, card(size)) for size in (24, 11, 2.7, 1.5))
    assert (whole.reach, whole.grants[HOST]) == ((48, 0), 0)
    assert half.layers_on_cards == 48 and 22 < half.experts_on_host < 30
    assert f"the experts of {half.experts_on_host} of its 48" in half.notes[0]
    assert half.card_bytes <= 11e9 and 18.5e9 < half.card_bytes + half.grants[HOST] < 21.5e9
    assert least.layers_on_cards == 48 and least.experts_on_host > 45
    assert 0 < tiny.layers_on_cards < 48 == tiny.experts_on_host
    assert placed(needs, card(11), layers_on_cards=10).reach == (10, 0)


def test_layers_that_share_a_cache_stay_together_and_windows_bound_their_memory():
    needs = needs_of("gemma4-e2b")
    assert len(needs.layers) == 14
    short, long = (needs.cache_bytes(n, needs.host_stepping) for n in (4096, 131072))
    # Three layers keep all of their keys and values, in one head of 512.
    assert long - short == (131072 - 4096) * 3 * 2 * 512 * 2

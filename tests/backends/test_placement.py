"""Placement, with described GPUs and the header of Llama 3.1 8B."""

import dataclasses
import random
from functools import partial

import pytest
from msgspec.structs import replace
from random_model import SHAPES, random_file

from wherry.backends.devices import CPU, DeviceInfo, FreeMemory, Speed
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import LoadOptions, place
from wherry.errors import NoRoomError, RequestError
from wherry.hosting.budget import Account, Budget
from wherry.models import build_graph
from wherry.protocol.cache_budget import CacheClaim, CacheReport, TowerClaim
from wherry.weights.recipes import RECIPES

from support.gpus import GIB, GPU, H100, RTX_3060, SECOND_GPU
from support.stepping import engine_config


def estimate_of(shape):
    return MemoryEstimate.of(
        build_graph(random_file(SHAPES[shape], RECIPES["Q4_K_M"])), engine_config()
    )


@pytest.fixture(scope="module")
def estimate():
    return estimate_of("llama3.1-8b")


def gpu(gigabytes, index=0):
    return replace(RTX_3060, index=index, free_bytes=int(gigabytes * 1e9))


def placed(estimate, *gpus, host=32 * GIB, **load_options):
    return place(estimate, FreeMemory(host, gpus), LoadOptions(**load_options), "llama")


def on_host(placement):
    return placement.pools[CPU].total(placement.capacity.cache_bytes)


def test_a_model_that_fits_is_all_on_the_gpu(estimate):
    small, large = placed(estimate, RTX_3060), placed(estimate, H100)
    for placement in (small, large):
        assert (
            placement.devices == (GPU,) * 32
            and not placement.least_bytes[CPU]
            and not placement.notes
        )
    assert 8192 < small.longest_context < large.longest_context == 131072
    weights = small.gpu_bytes(0)
    assert 4.92e9 < weights < 5.8e9
    assert small.longest_context >= 40_000 and small.capacity.cache_bytes < 300e6


def test_one_that_does_not_is_split_with_its_last_layers_on_the_gpu(estimate):
    placement = placed(estimate, gpu(4))
    count = placement.gpu_layers
    assert 15 < count < 22 and placement.devices == (CPU,) * (32 - count) + (GPU,) * count
    assert placement.longest_context >= 8192 and f"{count} of the 32 layers" in placement.notes[0]
    assert placed(estimate, gpu(4), context=32768).gpu_layers < count
    assert "only 0 of the 32" in placed(estimate, gpu(0.5)).notes[0]
    with pytest.raises(NoRoomError, match=r"needs 3.* only 2.0 GB"):
        placed(estimate, gpu(4), host=2 * 10**9)


def test_several_gpus_are_used_only_if_one_is_too_small(estimate):
    assert set(placed(estimate, gpu(4), gpu(9, 1)).devices) == {SECOND_GPU}
    assert set(placed(estimate, gpu(7), gpu(9, 1), main_gpu=0).devices) == {GPU}
    shared = placed(estimate, gpu(5), gpu(5, 1), gpu(1, 2))
    assert set(shared.devices) == {GPU, SECOND_GPU} and 13 <= shared.devices.count(GPU) <= 19
    assert placed(estimate, gpu(4), gpu(9, 1), main_gpu=0).devices[-1] == GPU
    assert set(placed(estimate, gpu(2.5), gpu(2.5, 1)).devices) == {CPU, GPU, SECOND_GPU}
    with pytest.raises(RequestError, match=r"main_gpu cannot be 3; choose among 0 \(RTX 3060\)"):
        placed(estimate, gpu(9), main_gpu=3)


def test_a_number_of_layers_is_obeyed_as_far_as_it_fits(estimate):
    for asked, given in ((0, 0), (7, 7), (32, 32), (999, 32)):
        placement = placed(estimate, RTX_3060, gpu_layers=asked)
        assert placement.gpu_layers == given and not placement.notes
    assert placed(estimate, RTX_3060, gpu_layers=0) == placed(estimate)
    assert "layers fit" in placed(estimate, gpu(4), gpu_layers=999).notes[0]


def test_no_device_is_ever_granted_more_than_it_has(estimate):
    chance, kinds = random.Random(0), set()
    for _ in range(150):
        gpus = [gpu(chance.uniform(-1, 8), n) for n in range(chance.randint(0, 3))]
        context = chance.choice([None, 100, 20_000, 10**7])
        asked = chance.choice([None, None, chance.randint(0, 40)])
        host = chance.randint(7 * GIB, 20 * GIB)
        placement = placed(estimate, *gpus, host=host, context=context, gpu_layers=asked)
        assert on_host(placement) <= host and placement.longest_context >= 2048
        assert all(placement.least_bytes.get(c.id, c.free_bytes) <= c.free_bytes for c in gpus)
        kinds.add(frozenset(placement.devices))
    assert len(kinds) > 10


def test_a_model_on_the_gpu_makes_way_rather_than_force_a_split(estimate):
    for size, fits in ((9, False), (30, True)):
        budget, on_gpu = Budget(), Account(placed(estimate, gpu(size)), 64 * GIB, lambda: 0)
        budget.offer(FreeMemory(0, (gpu(size),)), 64 * GIB, asked := (estimate, LoadOptions(), "m"))
        budget.open(on_gpu)
        budget.open(Account(placed(estimate), 64 * GIB, lambda: 0))
        found = FreeMemory(0, (gpu(size - on_gpu.placement.least_bytes[GPU] / 1e9),))
        _, placement, rivals = budget.offer(found, 64 * GIB, asked)
        assert placement.gpu_layers == 32 if fits else (placement, rivals) == (None, [on_gpu])


def test_experts_that_do_not_fit_are_paged_if_the_weight_cache_can_hold_them():
    estimate = estimate_of("qwen3-30b-a3b")
    assert not placed(estimate, host=21 * 10**9).capacity.pages_experts
    for context in (None, 30_000):
        paged = placed(estimate, host=11 * 10**9, context=context)
        assert paged.capacity.pages_experts and "read from disk" in paged.notes[0]
        assert 7e9 < on_host(paged) <= 11e9 and paged.longest_context >= (context or 8192)
    with pytest.raises(NoRoomError, match=r"needs 3\.. GB.* a smaller model"):
        placed(estimate, host=2 * 10**9)
    with pytest.raises(NoRoomError, match=r"raise WHERRY_WEIGHT_CACHE above 18 GB"):
        placed(dataclasses.replace(estimate, weight_cache_bytes=10**10), host=11 * 10**9)


def test_experts_are_the_first_to_stay_on_the_cpu():
    estimate = estimate_of("qwen3-30b-a3b")
    whole, half, least, tiny = (placed(estimate, gpu(size)) for size in (24, 11, 2.7, 1.5))
    assert (whole.reach, whole.least_bytes[CPU]) == ((48, 0), 0)
    assert half.gpu_layers == 48 and 22 < half.experts_on_host < 30
    assert f"the experts of {half.experts_on_host} of its 48" in half.notes[0]
    assert half.least_bytes[GPU] <= 11e9 and 18.5e9 < sum(half.least_bytes.values()) < 21.5e9
    assert least.gpu_layers == 48 and least.experts_on_host > 45
    assert 0 < tiny.gpu_layers < 48 == tiny.experts_on_host
    assert placed(estimate, gpu(11), gpu_layers=10).reach == (10, 0)


def test_layers_that_share_a_cache_stay_together_and_windows_bound_their_memory():
    estimate = estimate_of("gemma4-e2b")
    assert len(estimate.layers) == 14
    short, long = (estimate.cache_bytes(n, estimate.host_stepping) for n in (4096, 131072))
    # Three layers keep all of their keys and values, in one head of 512.
    assert long - short == (131072 - 4096) * 3 * 2 * 512 * 2


def test_a_gpu_with_the_hosts_memory_does_not_count_it_twice(estimate):
    unified = replace(gpu(9), is_unified=True)
    apart, shared = (placed(estimate, g, host=7_700_000_000) for g in (gpu(9), unified))
    assert apart.devices == shared.devices == (GPU,) * 32
    assert on_host(shared) == on_host(apart) + apart.least_bytes[GPU]
    assert 2048 < shared.longest_context < apart.longest_context
    with pytest.raises(NoRoomError):
        placed(estimate, unified, host=5 * 10**9)


def test_two_models_share_a_gpus_free_memory_and_give_it_back(estimate):
    budget, card, grants = Budget(), gpu(14.5), {}
    accounts = []
    for _ in range(2):
        used = sum(account.placement.least_bytes[GPU] for account in accounts)
        found = FreeMemory(0, (card.with_free(card.free_bytes - used),))
        _, placement, _ = budget.offer(found, 64 * GIB, (estimate, LoadOptions(), "m"))
        accounts.append(account := Account(placement, 64 * GIB, lambda: 0))
        budget.open(account)
        budget.activate(account, placement, partial(grants.__setitem__, account))
    first, second = accounts

    def claim(account, needed, committed, elsewhere=0, tower=None):
        """The account's cache takes up its last grant, and claims anew."""
        size, least = grants[account].cache_bytes, account.least
        sizes = {other: other.claim.budget for other in accounts} | {account: size}
        used = sum(other.placement.gpu_bytes(n) for other, n in sizes.items())
        made = CacheClaim(needed or least, needed or least, committed, committed, least, size, size)
        free = {GPU: card.free_bytes - used - elsewhere}
        budget.hear(account, CacheReport(made, (0, 0), free, tower))

    claim(first, 0, 2 * 10**9)
    claim(first, 0, 2 * 10**9)
    assert grants[first].cache_bytes == 2 * 10**9
    claim(second, 2 * 10**9, 2 * 10**9)
    assert grants[second].cache_bytes < 1.2e9 and grants[first].cache_bytes < 1e9
    claim(first, 0, grants[first].cache_bytes)
    assert grants[second].cache_bytes == 2 * 10**9
    claim(second, 0, 2 * 10**9)
    claim(second, 0, 2 * 10**9 - 1, elsewhere=10**9)
    assert grants[second].cache_bytes < 1.2e9 and grants[second].most_bytes < 2e9
    for _ in range(3):
        claim(second, 0, 2 * 10**9)
    assert grants[second].cache_bytes > 1.5e9
    claim(first, 0, first.least)
    claim(first, 0, first.least, tower=TowerClaim(0, GPU, 10**9))
    assert grants[second].cache_bytes < 1.2e9 and not grants[first].tower
    claim(second, 0, grants[second].cache_bytes)
    assert grants[first].tower.spare_bytes > 10**9


M2 = DeviceInfo("wgpu", 0, "Apple M2", 11 * GIB, 11 * GIB, is_unified=True)
HOST_SPEED = Speed(6e10, 4e11, 2e-6)


def test_a_gpu_that_is_slower_than_the_cpu_is_used_only_on_demand(estimate):
    fast, weak = (
        replace(M2, speeds=(Speed(*own, 1e-5), HOST_SPEED)) for own in ((9e10, 1e12), (3e10, 2e11))
    )
    assert placed(estimate, fast).gpu_layers == 32 and not placed(estimate, fast).notes
    assert (
        not placed(estimate, weak).gpu_layers and "CPU is faster" in placed(estimate, weak).notes[0]
    )
    assert placed(estimate, weak, gpu_layers=99).gpu_layers == 32


def test_an_embedder_goes_where_prompts_are_faster(estimate):
    gpu = replace(
        M2,
        speeds=(Speed(2e11, 3e11, 1e-5), HOST_SPEED),
    )
    prompts = dataclasses.replace(
        estimate, effort=estimate.effort._replace(decode_bytes=0, ops=300)
    )
    assert placed(estimate, gpu).gpu_layers and not placed(prompts, gpu).gpu_layers


def test_a_required_gpu_takes_every_layer_or_those_asked_for_or_the_load_fails(estimate):
    small = replace(M2, free_bytes=4 * GIB, is_unified=False)
    assert 0 < placed(estimate, small).gpu_layers < 32
    required = replace(small, is_required=True)
    assert placed(estimate, required, gpu_layers=9).gpu_layers == 9
    with pytest.raises(NoRoomError, match="32 layers of llama do not fit in the 4"):
        placed(estimate, required)


def test_with_too_little_unified_memory_the_cpu_runs_what_the_gpu_cannot():
    experts, large = (
        estimate_of("qwen3-30b-a3b"),
        replace(M2, total_bytes=24 * GIB, free_bytes=24 * GIB),
    )
    placement = placed(experts, large, host=12 * GIB)
    assert not placement.gpu_layers and placement.capacity.pages_experts
    assert "too little memory" in placement.notes[0]

"""Placement, with described GPUs and the header of Llama 3.1 8B."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from random_model import SHAPES, random_file

from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import LoadOptions, place
from wherry.errors import NoRoomError, RequestError
from wherry.hosting.budget import Budget
from wherry.models import build_graph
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


def test_a_model_that_fits_is_all_on_the_gpu(estimate):
    small, large = placed(estimate, RTX_3060), placed(estimate, H100)
    for placement in (small, large):
        assert (
            placement.devices == (GPU,) * 32 and not placement.grants[CPU] and not placement.notes
        )
    assert 8192 < small.capacity.context < large.capacity.context == 131072
    weights = small.gpu_bytes - small.capacity.cache_bytes
    assert 4.92e9 < weights < 5.8e9
    assert placed(estimate, RTX_3060, context=40_000).capacity.context >= 40_000


def test_one_that_does_not_is_split_with_its_last_layers_on_the_gpu(estimate):
    placement = placed(estimate, gpu(4))
    count = placement.gpu_layers
    assert 15 < count < 22 and placement.devices == (CPU,) * (32 - count) + (GPU,) * count
    assert placement.capacity.context >= 8192 and f"{count} of the 32 layers" in placement.notes[0]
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
        assert placement.host_bytes <= host and placement.capacity.context >= 2048
        assert all(placement.grants.get(c.id, c.free_bytes) <= c.free_bytes for c in gpus)
        kinds.add(frozenset(placement.devices))
    assert len(kinds) > 10


def test_a_model_on_the_gpu_makes_way_rather_than_force_a_split(estimate):
    class Tenant(SimpleNamespace):
        held_bytes, __hash__ = 0, object.__hash__

    on_gpu, on_host = (
        Tenant(placement=placed(estimate, gpu(11))),
        Tenant(placement=placed(estimate)),
    )
    for size, wanted in ((11, [on_gpu]), (30, None)):
        found = FreeMemory(64 * GIB, (gpu(size - on_gpu.placement.gpu_bytes / 1e9),))
        budget = Budget([on_gpu, on_host], found, is_fixed=True)
        placement, rivals = budget.offer(estimate, LoadOptions(), "llama")
        assert (placement, rivals) == (None, wanted) if wanted else placement.gpu_layers == 32


def test_experts_are_the_first_to_stay_on_the_cpu():
    estimate = estimate_of("qwen3-30b-a3b")
    whole, half, least, tiny = (placed(estimate, gpu(size)) for size in (24, 11, 2.7, 1.5))
    assert (whole.reach, whole.grants[CPU]) == ((48, 0), 0)
    assert half.gpu_layers == 48 and 22 < half.experts_on_host < 30
    assert f"the experts of {half.experts_on_host} of its 48" in half.notes[0]
    assert half.gpu_bytes <= 11e9 and 18.5e9 < half.gpu_bytes + half.grants[CPU] < 21.5e9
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
    assert apart.host_bytes + apart.gpu_bytes > 7.7e9 >= shared.host_bytes > shared.gpu_bytes
    with pytest.raises(NoRoomError):
        placed(estimate, unified, host=5 * 10**9)

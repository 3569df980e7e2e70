import random
import stat

import pytest

from wherry.engine.cache.disk import PageFileStore
from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.scheduler import Scheduler
from wherry.protocol.step import Capacity
from wherry.system.disk_cache import DiskCache

from support.ggufs import random_llama
from support.server import Server
from support.toys import FULL, RECURRENT, SLIDING, AsynchronousToy, summary
from support.traffic import engine_on, related_scripts, traffic


def session(folder, groups, scripts, seed, identity="model", budget=10**8, longest_reply=20):
    least = sum(group.most_pages(200, 40) * group.page_bytes for group in groups)
    capacity, backend = Capacity(40, 3, 3, 200, int(1.5 * least)), AsynchronousToy(groups)
    cache = KVCacheManager(groups, capacity)
    files = PageFileStore(DiskCache(folder, budget), identity)
    engine = engine_on(backend, Scheduler(cache, capacity, 0.01), page_files=files)
    done = traffic(engine, random.Random(seed), scripts, longest_reply=longest_reply)
    engine.disk_cache.close()
    for sequence in done:
        for length, row in sequence.outputs.items():
            assert list(row) == [summary(g.kind, sequence.script[:length]) for g in groups]
    return sum(sequence.cached_tokens for sequence in done)


@pytest.mark.parametrize("groups", [[FULL], [FULL, SLIDING], [FULL, RECURRENT]], ids=str)
def test_outputs_stay_right_through_restarts_damage_and_loss(groups, tmp_path):
    for seed in range(6):
        chance, folder = random.Random(seed), tmp_path / str(seed)
        scripts = related_scripts(chance, 8, 200)
        cold = session(folder, groups, scripts, seed)
        assert session(folder, groups, scripts, seed) > cold
        for path in chance.sample(sorted(folder.iterdir()), 4):
            path.write_bytes(path.read_bytes()[:-1]) if chance.random() < 0.7 else path.unlink()
        session(folder, groups, scripts, seed + 1)


@pytest.mark.posix
def test_pages_are_private_bounded_and_only_their_own_models(tmp_path):
    folder, script = tmp_path / "prompts", [list(range(161))]

    def cached(scripts=script, **settings):
        return session(folder, [FULL], scripts, 0, longest_reply=0, **settings)

    assert (cached(), cached(), cached(identity="other")) == (0, 160, 0)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    budget = 16 * max(path.stat().st_size for path in folder.iterdir())
    assert cached() == 160 and cached([[5] * 161], budget=budget) == 0
    assert sum(path.stat().st_size for path in folder.iterdir()) <= budget
    # What is left of the one that was used last is its start.
    assert cached(identity="other", budget=10**8) == 0 and 32 <= cached() < 160


def test_a_prefix_outlasts_an_unload_and_a_restart(tmp_path):
    path = random_llama(tmp_path / "m.gguf")
    prompt = "".join(random.Random(0).choices("abcdef", k=500))
    settings = {"WHERRY_DISK_CACHE": "1GB", "WHERRY_CACHE": str(tmp_path / "cache")}
    asked = {"raw": True, "logprobs": True, "options": {"num_predict": 5, "seed": 1}}
    with Server(tmp_path / "server", **settings) as server:
        model = server.create(path)
        first = server.generate(model, prompt, keep_alive=0, **asked)
        longer = server.generate(model, prompt * 2, **asked)
    with Server(tmp_path / "server", **settings) as server:
        again = server.generate(model, prompt * 2, **asked)
    with Server(tmp_path / "server", **settings, WHERRY_KV_CACHE_TYPE="q8_0") as server:
        other = server.generate(model, prompt, **asked)
    counts = [reply["prompt_eval_cached_count"] for reply in (first, longer, again, other)]
    assert counts == [0, 496, 992, 0] and again["logprobs"] == longer["logprobs"]

"""Repacked weights that are kept on disk, and mapped."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from random_model import SHAPES, write_model

import wherry
from wherry.backends.cpu import weights
from wherry.backends.cpu.driver import CpuDriver
from wherry.backends.devices import CPU, FreeMemory
from wherry.errors import NoRoomError
from wherry.graph.stages import Stage
from wherry.system import weight_cache
from wherry.system.platforms import PLATFORM
from wherry.system.weight_cache import WeightCache
from wherry.weights.recipes import RECIPES

from support.ggufs import random_llama
from support.server import Server, wait_until
from support.stepping import all_outputs, engine_config, graph_of, roomy_capacity

pytestmark = pytest.mark.posix


class Loader:
    def __init__(self, folder):
        self.folder, usual = folder / "cache" / "weights", engine_config(threads=1)
        self.folder.parent.mkdir()
        (usual.cache_folder / "kernels").mkdir(parents=True, exist_ok=True)
        (self.folder.parent / "kernels").symlink_to(usual.cache_folder / "kernels")
        self.config = replace(usual, cache_folder=self.folder.parent)
        self.models = [random_llama(folder / f"{n}.gguf", Kind.Q4_K, seed=n) for n in range(3)]
        self.outputs = {}

    @property
    def files(self):
        return list(self.folder.glob("*.weights"))

    def is_mapped(self, number, may_go_on=lambda: True, **settings):
        """Loads a model, checks its logits against those of its first load, and saves it."""
        graph, driver = graph_of(self.models[number]), CpuDriver(replace(self.config, **settings))
        stages = [Stage(CPU, graph.ops)]
        backend = driver.open(FreeMemory(0).devices[CPU], graph, stages, roomy_capacity(graph))
        try:
            found = all_outputs(backend, graph, [5, 6, 7]).tobytes()
            assert self.outputs.setdefault((number, *settings.get("cpu_isa", "")), found) == found
            if backend.is_unsaved:
                backend.save(may_go_on)
        finally:
            backend.close()
        return bool(backend.mapped_bytes)


@pytest.fixture
def loader(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LEAST_CACHED", 0)
    monkeypatch.setattr(weights, "_WRITE_BYTES", 1 << 17)
    monkeypatch.setattr(weight_cache, "_FREE_BYTES", 0)
    return Loader(tmp_path)


def test_a_second_load_repacks_nothing(loader, monkeypatch):
    assert not loader.is_mapped(0)
    monkeypatch.delattr(weights, "_repack")
    assert loader.is_mapped(0) and loader.folder.stat().st_mode & 0o077 == 0


def overwrite(path):
    """Changes bytes in the middle, and hides that as well as a program can."""
    before = path.stat()
    with path.open("rb+") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("kind", ["weights", "record"])
@pytest.mark.parametrize("damage", [overwrite, Path.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_file_is_not_used_and_is_written_again(loader, damage, kind):
    loader.is_mapped(0)
    damage(*loader.folder.glob(f"*.{kind}"))
    assert [loader.is_mapped(0), loader.is_mapped(0)] == [False, True] and len(loader.files) == 1


def test_a_file_serves_only_its_own_source_layout_and_code(loader, monkeypatch):
    loader.is_mapped(1)
    loader.is_mapped(0)
    shutil.copy2(loader.models[1], loader.models[0])
    loader.outputs[0,] = loader.outputs[1,]
    assert not loader.is_mapped(0) and not loader.is_mapped(0, cpu_isa="portable")
    monkeypatch.setattr(weights, "source_digest", lambda _: "a later release")
    assert not loader.is_mapped(0) and len(loader.files) == 3
    loader.models[0].unlink()
    WeightCache(loader.config).prune()
    assert len(loader.files) == 1
    loader.is_mapped(2, may_go_on=lambda: loader.models[2].unlink() or True)
    assert len(loader.files) == 1


@pytest.mark.parametrize("bound", ["cap", "disk"])
def test_the_least_recently_used_file_makes_room(loader, bound, monkeypatch):
    loader.is_mapped(0)
    size = loader.files[0].stat().st_size

    def disk_usage(_):
        return 1, 0, int(room * size) - sum(path.stat().st_size for path in loader.folder.iterdir())

    room = 2.5
    if bound == "cap":
        loader.config = replace(loader.config, weight_cache_bytes=int(room * size))
    else:
        monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert [loader.is_mapped(n) for n in (1, 0, 2, 0, 2, 1)] == [0, 1, 0, 1, 1, 0]
    if bound == "cap":
        assert not loader.is_mapped(0, weight_cache_bytes=size - 1)
    else:
        room = 0.9
        with pytest.raises(NoRoomError, match="free some of that disk"):
            loader.is_mapped(0)
    assert len(loader.files) == 2


def test_a_file_that_windows_has_mapped_stays_and_counts(loader, monkeypatch):
    loader.is_mapped(0)
    (mapped,), unlink = loader.files, Path.unlink
    loader.is_mapped(1)
    loader.config = replace(loader.config, weight_cache_bytes=2 * mapped.stat().st_size)

    def refuse(path, missing_ok=False):
        if path == mapped:
            raise PermissionError
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", refuse)
    monkeypatch.setattr(PLATFORM, "is_in_use", lambda _: True)
    assert [loader.is_mapped(n) for n in (2, 0, 2)] == [False, True, True] and len(
        loader.files
    ) == 2


def test_a_write_that_is_stopped_goes_on_later_and_one_that_is_killed_starts_again(loader):
    sizes = []
    while not loader.is_mapped(0, may_go_on=partial(next, iter([True] * len(sizes)), False)):
        sizes.append(loader.files[0].stat().st_size)
    assert len(sizes) > 3 and sizes == sorted(set(sizes))
    loader.is_mapped(1, may_go_on=lambda: False)
    with min(loader.files, key=lambda path: path.stat().st_size).open("ab") as file:
        file.write(b"half a piece")
    assert [loader.is_mapped(1), loader.is_mapped(1)] == [False, True]


def test_a_model_with_more_experts_than_memory_answers_as_with_enough(
    loader, tmp_path, monkeypatch
):
    sizes = {"model_type": "qwen3_moe", "num_experts": 64, "moe_intermediate_size": 256}
    write_model(path := tmp_path / "moe.gguf", SHAPES["tiny"] | sizes, RECIPES["Q8_0"])
    monkeypatch.setenv("WHERRY_CACHE", str(loader.folder.parent))

    def logprobs():
        with wherry.load(path) as model:
            options = {"temperature": 0, "num_predict": 8}
            return (
                model.generate("Hello", raw=True, logprobs=True, options=options).result().logprobs
            )

    monkeypatch.setenv("WHERRY_WEIGHT_CACHE", "0")
    wanted = logprobs()
    monkeypatch.setenv("WHERRY_MEMORY", "160MB")
    with pytest.raises(wherry.WherryError, match="raise WHERRY_WEIGHT_CACHE"):
        logprobs()
    monkeypatch.delenv("WHERRY_WEIGHT_CACHE")
    for _ in range(2):
        with pytest.warns(UserWarning, match="read from disk"):
            assert logprobs() == wanted and np.isfinite(wanted[-1].logprob)
    assert len(loader.files) == 1


def test_a_server_writes_the_file_even_if_it_unloads_at_once_and_rm_frees_it(
    loader, tmp_path, smol_gguf
):
    with Server(tmp_path / "server", WHERRY_CACHE=str(loader.folder.parent)) as server:
        model = server.create(smol_gguf, parameters={"temperature": 0, "num_predict": 8})
        first = server.generate(model, keep_alive=0)
        wait_until(lambda: "unloaded" in server.log)
        assert server.generate(model)["response"] == first["response"]
        mapped = {Path(m.path) for runner in server.runners for m in runner.memory_maps()}
        assert mapped & set(loader.files)
        server.http.request("DELETE", "/api/delete", json={"model": model})
        wait_until(lambda: not loader.files)

"""Several processes change one store at once, and some are killed on their way."""

import json
import multiprocessing
import random
import sys
import time

import pytest

from wherry.store.names import ModelName
from wherry.store.pull import pull

from support.ggufs import random_llama
from support.registry import FileHost, Registry
from support.server import digest
from support.store_worker import work
from support.stores import store_at

# Other tests have left threads in this process, which a plain fork would cut in two.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
PROCESSES.set_forkserver_preload(["wherry.store.pull", "wherry.store.create"])


def assert_whole(root):
    """By the layout alone, with none of wherry's code."""
    manifests = [json.loads(path.read_bytes()) for path in root.glob("manifests/*/*/*/*")]
    for layer in (each for m in manifests for each in (m["config"], *m["layers"])):
        data = (root / "blobs" / layer["digest"].replace(":", "-")).read_bytes()
        assert digest(data) == layer["digest"]
    return len(manifests)


@pytest.mark.parametrize("seed", range(2))
def test_every_listed_model_stays_whole(tmp_path, seed):
    chance, root, checked = random.Random(seed), tmp_path / "store", 0
    weights = [random_llama(tmp_path / "m.gguf", width=64, seed=n).read_bytes() for n in range(2)]
    reports, done = PROCESSES.Pipe(duplex=False)
    with FileHost() as files, Registry(files) as registry:
        published = [registry.publish(f"m{n}", {"model": weights[n % 2]}) for n in range(3)]

        def start():
            process = PROCESSES.Process(target=work, args=(root, published, chance.random(), done))
            process.start()
            return process

        workers = [start() for _ in range(4)]
        try:
            for _ in range(8):
                for _ in range(chance.randint(10, 25)):
                    assert reports.poll(60) and reports.recv_bytes()
                with store_at(root).blobs.workspace.lock:
                    checked += assert_whole(root)
                time.sleep(chance.random() / 20)
                assert all(worker.exitcode is None for worker in workers)
                workers.pop(chance.randrange(4)).kill()
                workers.append(start())
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        store = store_at(root)
        assert checked and assert_whole(root) == len(store.all())
        for name in published:
            pull(store, ModelName.parse(name), lambda _: None, insecure=True)
    store.tidy()
    assert assert_whole(root) >= 3 and not list(root.glob(".wherry/.wherry-*"))

"""The real server is killed, or runs out of disk, while it writes to its store."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from gguf import GGMLQuantizationType as Kind

from support.ggufs import random_llama, scripted_llama
from support.registry import FileHost, Registry
from support.server import WHERRY, Server, digest, wait_until

DISK_BYTES = 40 << 20
OWN_DISK = f'mount -t tmpfs -o size={DISK_BYTES} none "$OLLAMA_MODELS" && exec "$@"'


@pytest.fixture
def registry():
    with FileHost() as files, Registry(files) as running:
        yield running


@pytest.fixture
def weights(tmp_path):
    return scripted_llama(tmp_path / "m.gguf", ["b"]).read_bytes() + bytes(4 << 20)


def used_bytes(store):
    """Files may come and go meanwhile."""
    total = 0
    for path in store.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512 * path.is_file()
    return total


def assert_whole(server, store, kept):
    assert set(server.stored()) >= {kept} and server.generate(kept)["response"] == "a"
    for blob in (store / "blobs").iterdir():
        assert digest(blob.read_bytes()) == blob.name.replace("-", ":")
    assert not list(store.glob(".wherry/.wherry-*"))
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_kill_during_an_upload_a_pull_and_a_create(tmp_path, registry, weights, smol_folder):
    store, name = tmp_path / "server/models", registry.publish("m", {"model": weights})
    registry.files.drop_after, registry.files.allowance = 1 << 20, 2 << 20
    upload, is_killed = weights + b"more", threading.Event()

    def half():
        yield upload[: 3 << 20]
        is_killed.wait()

    with ThreadPoolExecutor() as pool, Server(tmp_path / "server") as server:
        kept = server.scripted("a")
        source = {path.name: server.upload(path) for path in smol_folder.glob("[!.]*")}
        before = used_bytes(store)
        try:
            calls = [pool.submit(server.http.post, f"/api/blobs/{digest(upload)}", content=half())]
            calls += [pool.submit(server.post, "/api/pull", model=name, insecure=True)]
            wait_until(lambda: used_bytes(store) > before + (9 << 19))
            wait_until(lambda: b"2097152" in b"".join(map(Path.read_bytes, store.rglob("*.json"))))
            # It would replace the model that is kept.
            create = {"model": kept, "files": source, "quantize": "q4_K_M"}
            calls += [pool.submit(server.post, "/api/create", **create)]
            wait_until(lambda: used_bytes(store) > before + (8 << 20))
            server.process.kill()
        finally:
            is_killed.set()
        assert all(isinstance(call.exception(), httpx.TransportError) for call in calls)
    with Server(tmp_path / "server") as server:
        assert set(server.stored()) == {kept}
        assert_whole(server, store, kept)
        assert server.http.head(f"/api/blobs/{digest(upload)}").status_code == 404
        registry.files.drop_after, registry.files.allowance, registry.files.sent = None, 10**9, 0
        server.ok("/api/pull", model=name, insecure=True, stream=False)
        assert server.generate(name)["response"] == "b" and registry.files.sent < 3 << 20


@pytest.fixture
def cramped(tmp_path):
    """A server with a small disk of its own, and the path to that from outside."""
    (store := tmp_path / "server/models").mkdir(parents=True)
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c", OWN_DISK, "sh"]
    try:
        subprocess.run(
            [*mounting, "true"], env=os.environ | {"OLLAMA_MODELS": str(store)}, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system lets no process mount a disk of its own")
    with Server(tmp_path / "server", [*mounting, *WHERRY]) as server:
        yield server, Path(f"/proc/{server.process.pid}/root{store}")


def test_a_full_disk(cramped, tmp_path, registry, weights):
    (server, store), name = cramped, registry.publish("m", {"model": weights})
    kept, floats = server.scripted("a"), random_llama(tmp_path / "floats.gguf", Kind.F16)
    blob, source = f"/api/blobs/{digest(weights + b'more')}", {"m.gguf": server.upload(floats)}
    bodies = {
        "/api/pull": {"model": name, "insecure": True},
        "/api/create": {"model": kept, "files": source, "quantize": "q8_0"},
        "/api/copy": {"source": kept, "destination": "copy"},
    }

    def attempt(path):
        if path == blob:
            return server.http.post(path, content=iter([weights, b"more"]))
        return server.post(path, stream=False, **bodies[path])

    filler = store / "filler"
    for left, paths in ((100_000, [blob, "/api/pull", "/api/create"]), (0, [blob, *bodies])):
        filler.write_bytes(b"")
        room = os.statvfs(store)
        filler.write_bytes(bytes(room.f_bavail * room.f_frsize - left))
        before = used_bytes(store)
        for path in paths:
            refusal = attempt(path)
            assert refusal.status_code == 507 and "WHERRY_MODELS" in refusal.text, path
        assert set(server.stored()) == {kept} and used_bytes(store) < before + 20_000
        assert_whole(server, store, kept)
    filler.unlink()
    assert all(attempt(path).is_success for path in (blob, *bodies))
    assert server.generate(name)["response"] == "b"


def test_a_pull_that_fills_the_disk_on_its_way_is_resumed(cramped, registry, weights):
    (server, store), name = cramped, registry.publish("m", {"model": weights})
    kept, files = server.scripted("a"), registry.files
    files.drop_after = files.allowance = 2 << 20
    with ThreadPoolExecutor() as pool:
        before = used_bytes(store)
        pulling = pool.submit(server.lines, "/api/pull", model=name, insecure=True)
        wait_until(lambda: used_bytes(store) > before + (2 << 20))
        wait_until(lambda: b"2097152" in b"".join(map(Path.read_bytes, store.rglob("*.json"))))
        with suppress(OSError):
            (store / "filler").write_bytes(bytes(DISK_BYTES))
        files.drop_after, files.allowance = None, 10**9
        assert "No space left" in pulling.result()[-1]["error"]
    assert set(server.stored()) == {kept}
    assert_whole(server, store, kept)
    (store / "filler").unlink()
    files.sent = 0
    server.ok("/api/pull", model=name, insecure=True, stream=False)
    assert server.generate(name)["response"] == "b" and files.sent < 3 << 20

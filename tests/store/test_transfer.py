import json
import random
import time
from email.utils import formatdate

import pytest

from wherry.errors import WherryError
from wherry.store import download, push, retries
from wherry.store.names import ModelName
from wherry.store.pull import pull

from support.ollama_store import LIST_TYPE, OllamaStore, listing, reference
from support.registry import FileHost, Registry
from support.server import digest
from support.stores import store_at

WEIGHTS = random.Random(0).randbytes(100_000)


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(download, "LEAST_PART_BYTES", 10_000)
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(push, "PART_BYTES", 30_000)
    with FileHost() as files, Registry(files) as running:
        yield running


def pulled(root, name):
    store, name = store_at(root), ModelName.parse(name)
    pull(store, name, lambda _: None, insecure=True)
    return store.get(name)


def test_a_blob_comes_in_ranges_and_no_credential_follows_the_redirect(registry, tmp_path):
    model = pulled(tmp_path, registry.publish("m", {"model": WEIGHTS}))
    assert model.weights_path.read_bytes() == WEIGHTS
    assert model.manifest_bytes in registry.manifests.values()
    requests = [headers for _, path, headers in registry.files.requests if digest(WEIGHTS) in path]
    assert len({headers["Range"] for headers in requests}) == 10
    assert not any("Authorization" in headers for headers in requests)


@pytest.mark.parametrize("fault", [{"drop_after": 700}, {"takes_ranges": False}])
def test_a_poor_file_host(registry, tmp_path, fault):
    vars(registry.files).update(fault)
    assert (
        pulled(tmp_path, registry.publish("m", {"model": WEIGHTS})).weights_path.read_bytes()
        == WEIGHTS
    )


def test_a_failed_pull_resumes_after_a_restart(registry, tmp_path):
    name, files = registry.publish("m", {"model": WEIGHTS}), registry.files
    files.drop_after, files.allowance = 2000, 60_000
    with pytest.raises(WherryError, match="pull again to resume"):
        pulled(tmp_path, name)
    store_at(tmp_path).tidy()
    assert (
        not store_at(tmp_path).all()
        and not (tmp_path / "blobs" / f"sha256-{digest(WEIGHTS)[7:]}").exists()
    )
    files.drop_after, files.allowance, files.sent = None, float("inf"), 0
    assert pulled(tmp_path, name).weights_path.read_bytes() == WEIGHTS
    assert files.sent < 45_000


def test_damaged_data_is_refused_and_the_next_pull_starts_afresh(registry, tmp_path):
    name = registry.publish("m", {"model": WEIGHTS})
    registry.files.blobs[digest(WEIGHTS)] = WEIGHTS[::-1]
    with pytest.raises(WherryError, match="does not match its digest"):
        pulled(tmp_path, name)
    registry.files.blobs[digest(WEIGHTS)] = WEIGHTS
    assert pulled(tmp_path, name).weights_path.read_bytes() == WEIGHTS


def test_a_digest_cannot_name_a_path(registry, tmp_path):
    name = registry.publish("m", {"model": WEIGHTS})
    ((path, manifest),) = registry.manifests.items()
    registry.manifests[path] = manifest.replace(digest(WEIGHTS).encode(), b"sha256:../../probe")
    with pytest.raises(WherryError, match="manifest"):
        pulled(tmp_path / "store", name)
    assert not list(tmp_path.iterdir())


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(registry, tmp_path):
    with pytest.raises(WherryError, match=r"'mamba'.*llama"):
        pulled(tmp_path, registry.publish("m", {"model": WEIGHTS}, family="mamba"))
    assert registry.files.sent < 1000


def test_the_key_signs_in_only_at_the_registry_itself(registry, tmp_path):
    registry.realm = f"http://{registry.files.host}/token"
    with pytest.raises(WherryError, match="another site"):
        pulled(tmp_path, registry.publish("m", {"model": WEIGHTS}))
    assert not registry.files.requests


def test_what_is_pushed_in_parts_pulls_back(registry, tmp_path):
    model = pulled(tmp_path / "a", registry.publish("m", {"model": WEIGHTS, "system": b"Ahoy."}))
    registry.files.blobs.clear()
    registry.manifests.clear()
    push.push(store_at(tmp_path / "a"), model.name, lambda _: None, insecure=True)
    uploads = [headers for method, _, headers in registry.files.requests if method == "PUT"]
    assert len(uploads) == 6 and not any("Authorization" in headers for headers in uploads)
    again = pulled(tmp_path / "b", str(model.name))
    assert (again.weights_path.read_bytes(), again.system) == (WEIGHTS, "Ahoy.")
    assert json.loads(again.manifest_bytes) == json.loads(model.manifest_bytes)


def test_a_pull_replaces_a_damaged_blob(registry, tmp_path):
    name = registry.publish("m", {"model": WEIGHTS})
    pulled(tmp_path, name).weights_path.write_bytes(WEIGHTS[::-1])
    assert pulled(tmp_path, name).weights_path.read_bytes() == WEIGHTS
    sent = registry.files.sent
    pulled(tmp_path, name)
    assert registry.files.sent == sent


@pytest.mark.parametrize("part", ["manifests", "token", digest(WEIGHTS)])
def test_a_wait_that_the_registry_asks_for_is_kept(registry, tmp_path, part):
    name, started = registry.publish("m", {"model": WEIGHTS}), time.perf_counter()
    registry.waits[part] = "1"
    assert pulled(tmp_path, name).weights_path.read_bytes() == WEIGHTS
    assert time.perf_counter() - started >= 1


def test_a_wait_may_be_a_date_and_one_that_is_too_long_is_passed_on(registry, tmp_path):
    registry.waits["manifests"] = formatdate(time.time() + 7205, usegmt=True)
    with pytest.raises(WherryError, match=r"a wait of 720\d s"):
        pulled(tmp_path, registry.publish("m", {"model": WEIGHTS}))


@pytest.mark.parametrize("part_bytes", [10_000, 10**6])
def test_a_host_that_stops_honouring_ranges_sends_the_blob_again(
    registry, tmp_path, monkeypatch, part_bytes
):
    monkeypatch.setattr(download, "LEAST_PART_BYTES", part_bytes)
    files, answer = registry.files, registry.files.answer

    def worsening(*request):
        files.takes_ranges = files.sent < 5000
        files.drop_after = 3000 if files.takes_ranges else 60_000 if files.sent < 10**5 else None
        return answer(*request)

    files.answer = worsening
    model = pulled(tmp_path, registry.publish("m", {"model": WEIGHTS}))
    assert model.weights_path.read_bytes() == WEIGHTS


def publish_list(registry, *children):
    """Each child is its runner, its format and its layers."""
    references = []
    for runner, format, layers in children:
        registry.publish("child", layers)
        data = registry.manifests["/v2/crew/child/manifests/latest"]
        registry.files.blobs[digest(data)] = data
        references.append(reference(data, runner, format))
    registry.manifests["/v2/crew/list/manifests/latest"] = listing(*references)
    return f"{registry.host}/crew/list"


def test_of_a_list_only_the_gguf_child_is_pulled(registry, tmp_path):
    mlx, ggml = ("mlx", "safetensors", {"tensor": b"mlx"}), ("ggml", "gguf", {"model": b"ggml"})
    model = pulled(
        tmp_path, publish_list(registry, mlx, ggml, ("llamacpp", "gguf", {"model": WEIGHTS}))
    )
    assert model.weights_path.read_bytes() == WEIGHTS
    assert not any(digest(d) in path for d in (b"mlx", b"ggml") for _, path, _ in registry.requests)
    headers = registry.requests[0][2]
    assert LIST_TYPE in headers["Accept"] and headers["User-Agent"].startswith("ollama/0.40.0 (")
    with pytest.raises(WherryError, match="MLX"):
        pulled(tmp_path, publish_list(registry, mlx))


def test_a_pull_leaves_ollama_its_weights_for_another_runner(registry, tmp_path):
    theirs = OllamaStore(tmp_path)
    name = publish_list(registry, ("llamacpp", "gguf", {"model": WEIGHTS}))
    mlx, path = theirs.blob(theirs.manifest(("tensor", b"mlx"))), "/v2/crew/list/manifests/latest"
    served = listing(reference(mlx, "mlx"), *json.loads(registry.manifests[path])["manifests"])
    registry.manifests[path] = served
    entry = tmp_path / "manifests-v2" / registry.host.replace(":", "%3A") / "crew/list/latest"
    entry.parent.mkdir(parents=True)
    entry.write_bytes(served)
    assert pulled(tmp_path, name).runner == "llamacpp"
    assert theirs.path(b"mlx").exists() and entry.read_bytes() == served


@pytest.mark.parametrize(
    ("layers", "config", "clue"),
    [
        ({"tensor": WEIGHTS}, {}, "MLX"),
        ({"model": WEIGHTS}, {"family": "mamba"}, "'mamba'"),
        ({"model": WEIGHTS}, {"renderer": "novel"}, "'novel'"),
    ],
)
def test_a_model_that_cannot_run_costs_no_download(registry, tmp_path, layers, config, clue):
    with pytest.raises(WherryError, match=clue):
        pulled(tmp_path, registry.publish("m", layers, **config))
    assert registry.files.sent < 200


def test_a_version_is_no_reason_to_refuse_but_the_registrys(registry, tmp_path):
    assert pulled(tmp_path, registry.publish("m", {"model": WEIGHTS}, requires="9.0.0")).is_whole
    with pytest.raises(WherryError, match=r"too-new.* upgrade wherry") as refusal:
        pulled(tmp_path, f"{registry.host}/crew/too-new")
    assert "download" not in str(refusal.value)


def test_proxy_settings_work_or_are_named(registry, tmp_path, monkeypatch):
    name = registry.publish("m", {"model": WEIGHTS})
    monkeypatch.setenv("ALL_PROXY", f"socks5://{registry.host}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert pulled(tmp_path, name).is_whole
    monkeypatch.setenv("ALL_PROXY", f"gopher://{registry.host}")
    with pytest.raises(WherryError, match="ALL_PROXY"):
        pulled(tmp_path, name)

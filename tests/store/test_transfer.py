import json
import random

import pytest

from wherry.errors import WherryError
from wherry.store import download, push
from wherry.store.names import ModelName
from wherry.store.pull import pull
from wherry.store.store import Store

from support.registry import FileHost, Registry
from support.server import digest

WEIGHTS = random.Random(0).randbytes(100_000)


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(download, "LEAST_PART_BYTES", 10_000)
    monkeypatch.setattr(download, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(push, "PART_BYTES", 30_000)
    with FileHost() as files, Registry(files) as running:
        yield running


def pulled(root, name):
    store, name = Store(root), ModelName.parse(name)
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
    Store(tmp_path).tidy()
    assert (
        not Store(tmp_path).all()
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
    push.push(Store(tmp_path / "a"), model.name, lambda _: None, insecure=True)
    uploads = [headers for method, _, headers in registry.files.requests if method == "PUT"]
    assert len(uploads) == 6 and not any("Authorization" in headers for headers in uploads)
    again = pulled(tmp_path / "b", str(model.name))
    assert (again.weights_path.read_bytes(), again.system) == (WEIGHTS, "Ahoy.")
    assert json.loads(again.manifest_bytes) == json.loads(model.manifest_bytes)

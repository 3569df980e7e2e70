import errno
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wherry.config import StoreConfig
from wherry.errors import NotFoundError, RequestError, WherryError
from wherry.store.create import CreateRequest, create
from wherry.store.names import ModelName
from wherry.store.store import Store
from wherry.system.platforms import PLATFORM

from support.ggufs import random_llama
from support.stores import store_at

name = ModelName.parse


def make(store, text, path=None, **fields):
    if path:
        fields["files"] = {"m.gguf": store.blobs.add_bytes(path.read_bytes())}
    create(store, name(text), CreateRequest(**fields), lambda _: None)
    return store.get(name(text))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def weights(tmp_path):
    return random_llama(tmp_path / "m.gguf", width=64)


def test_ollamas_models_are_used_in_place_and_never_changed(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    theirs = store_at(tmp_path / ".ollama/models")
    original = make(theirs, "Theirs", weights)
    before, store = snapshot(theirs.root), Store(StoreConfig.from_env())
    store.tidy()
    assert store.get(name("theirs")).weights_path == original.weights_path
    assert "Theirs:latest" in [str(model.name) for model in store.all()] and not store.root.exists()
    with pytest.raises(RequestError, match="only reads"):
        store.delete(name("theirs"))
    make(store, "gone", parent="theirs")
    store.delete(name("gone"))
    ours = make(store, "ours", parent="theirs", system="Ahoy.")
    assert snapshot(theirs.root) == before
    assert ours.weights_path.stat().st_ino == original.weights_path.stat().st_ino
    theirs.delete(name("theirs"))
    assert store.get(name("ours")).weights_path.read_bytes() == weights.read_bytes()


def test_only_what_we_wrote_and_left_behind_is_pruned(weights, tmp_path):
    store = store_at(tmp_path / "store")
    model = make(store, "m", weights)
    foreign = [store.root / "blobs" / f"sha256-{'0' * 64}{ending}" for ending in ("", "-partial")]
    for path in foreign:
        path.write_text("theirs")
    old = store.blobs.add_bytes(b"an old upload")
    for path in store.root.rglob("*"):
        os.utime(path, (0, 0))
    fresh = store.blobs.add_bytes(b"an upload that a create may follow")
    store.tidy()
    assert not store.blobs.find(old) and store.blobs.find(fresh)
    assert all(path.exists() for path in (*foreign, model.weights_path))


def test_a_blob_goes_with_the_last_model_that_uses_it(weights, tmp_path):
    store = store_at(tmp_path / "store")
    blob = make(store, "a", weights).weights_path
    make(store, "b", parent="a", system="one")
    make(store, "b", parent="a", system="two")
    store.delete(name("a"))
    assert blob.exists() and b"one" not in snapshot(store.root).values()
    store.delete(name("b"))
    assert set(snapshot(store.root)) <= {store.root / ".wherry/lock"}


def test_a_failed_write_leaves_the_old_model_whole(weights, tmp_path, monkeypatch):
    store = store_at(tmp_path / "store")
    make(store, "m", weights, system="old")
    replace = Path.replace

    def fail_on_manifests(source, target):
        if "manifests" in Path(target).parts:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_manifests)
    with pytest.raises(Exception, match="No space left"):
        make(store, "m", parent="m", system="new")
    assert store.get(name("m")).system == "old"


def test_a_model_that_is_deleted_during_a_listing_is_left_out(weights, tmp_path, monkeypatch):
    store, scandir = store_at(tmp_path / "store"), os.scandir
    make(store, "kept", weights)
    make(store, "crew/gone", parent="kept")

    def delete_before_entering(path):
        if Path(path).name == "gone":
            monkeypatch.undo()
            store.delete(name("crew/gone"))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", delete_before_entering)
    assert [model.name.model for model in store.all()] == ["kept"]


def test_a_damaged_manifest_hides_no_other_model_and_can_be_removed(weights, tmp_path):
    store = store_at(tmp_path / "store")
    make(store, "good", weights)
    make(store, "bad", parent="good")
    (store.root / "manifests/registry.ollama.ai/library/bad/latest").write_text("{")
    assert [model.name.model for model in store.all()] == ["good"]
    store.delete(name("bad"))
    with pytest.raises(NotFoundError):
        store.get(name("bad"))


@pytest.mark.parametrize(
    "text",
    [
        *("..", "../m", "a/../m", "m:..", "a/b/c/d", "/m", "m\0", "a\\b", "m\n"),
        *("c:../x", "c:../a/x", "C:1/a/x", "http://c:../a/x"),
    ],
)
def test_a_name_cannot_leave_the_store(text):
    with pytest.raises(RequestError, match="invalid model name"):
        name(text)


@given(
    st.lists(
        st.lists(st.sampled_from([*"c:.\\1", "..", "ab"]), max_size=4).map("".join), max_size=3
    )
)
def test_every_name_lies_four_folders_below_the_manifests_on_any_system(parts):
    with suppress(RequestError):
        parsed = name("/".join(parts))
        for root in (PurePosixPath("/store"), PureWindowsPath("d:/store"), PureWindowsPath("c:/s")):
            assert root.joinpath(*parsed).relative_to(root).parts == parsed and ".." not in parsed


def test_on_windows_a_name_cannot_be_a_device(monkeypatch):
    monkeypatch.setattr(PLATFORM, "takes_any_name", True)
    assert name("nul")
    monkeypatch.setattr(PLATFORM, "takes_any_name", False)
    for text in ("nul", "m:CON", "aux/m", "com1.example/a/m", "m.", "m:v1.", "host./a/m"):
        with pytest.raises(RequestError, match="device"):
            name(text)


@pytest.mark.parametrize("part", ["crew", "b", "latest"])
def test_what_cannot_be_read_counts_as_in_use(weights, tmp_path, monkeypatch, part):
    store = store_at(tmp_path / "store")
    blob = make(store, "a:1", weights).weights_path
    make(store, "crew/b", parent="a:1")

    def closed(opening):
        def open_unless_closed(path):
            if Path(path).name == part:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return opening(path)

        return open_unless_closed

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", closed(os.scandir))
        patch.setattr(Path, "read_bytes", closed(Path.read_bytes))
        store.delete(name("a:1"))
        assert store.all() == []
        if part == "latest":
            with pytest.raises(WherryError, match="cannot be read") as caught:
                store.get(name("crew/b"))
            assert caught.value.code == "internal"
    for path in store.root.rglob("*"):
        os.utime(path, (0, 0))
    store.tidy()
    assert blob.read_bytes() == weights.read_bytes()


@pytest.mark.posix
def test_blobs_that_a_link_to_an_absent_disk_kept_go_once_it_is_removed(weights, tmp_path):
    store = store_at(tmp_path / "store")
    blob = make(store, "a", weights).weights_path
    (link := store.root / "manifests/elsewhere").symlink_to(tmp_path / "unmounted")
    store.delete(name("a"))
    assert blob.exists()
    link.unlink()
    for path in store.root.rglob("*"):
        os.utime(path, (0, 0))
    store.tidy()
    assert not blob.exists()


def test_a_job_keeps_its_blobs_while_another_removes_their_model(weights, tmp_path):
    make(store := store_at(tmp_path / "store"), "a", weights, system="Ahoy.")
    with store.transaction() as copying:
        manifest = copying.hold(name("a")).manifest_bytes
        (other := store_at(store.root)).delete(name("a"))
        other.tidy()
        copying.save(name("b"), manifest)
    assert store.get(name("b")).weights_path.read_bytes() == weights.read_bytes()


@pytest.mark.posix
def test_a_conversation_that_version_1_saved_becomes_private(weights, tmp_path):
    make(store := store_at(tmp_path / "store"), "a", weights, system="Public.")
    make(store, "diary", parent="a", messages=[{"role": "user", "content": "Secret."}])
    for path in store.root.glob("blobs/*"):
        path.chmod(0o644)
    store.tidy()
    for path in store.root.glob("blobs/*"):
        assert path.stat().st_mode & 0o777 == (0o600 if b"Secret." in path.read_bytes() else 0o644)


@pytest.mark.posix
def test_in_a_store_that_a_group_shares_that_group_can_run_a_conversation(weights, tmp_path):
    (root := tmp_path / "store").mkdir()
    root.chmod(0o2775)
    model = make(
        store_at(root), "diary", weights, messages=[{"role": "user", "content": "Secret."}]
    )
    (layer,) = model.manifest.of_kind("messages")
    assert model.blobs.path(layer.digest).stat().st_mode & 0o777 == 0o640

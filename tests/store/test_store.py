import os
from pathlib import Path

import pytest

from wherry.errors import NotFoundError, RequestError
from wherry.store.create import Blueprint, create
from wherry.store.names import ModelName
from wherry.store.store import Store

from support.ggufs import random_llama

name = ModelName.parse


def make(store, text, path=None, **fields):
    if path:
        fields["files"] = {"m.gguf": store.blobs.add_bytes(path.read_bytes())}
    create(store, name(text), Blueprint(**fields), lambda _: None)
    return store.get(name(text))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def weights(tmp_path):
    return random_llama(tmp_path / "m.gguf", width=64)


def test_ollamas_models_are_used_in_place_and_never_changed(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    theirs = Store(tmp_path / ".ollama/models")
    original = make(theirs, "Theirs", weights)
    before, store = snapshot(theirs.root), Store.from_settings()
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
    store = Store(tmp_path / "store")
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
    store = Store(tmp_path / "store")
    blob = make(store, "a", weights).weights_path
    make(store, "b", parent="a", system="one")
    make(store, "b", parent="a", system="two")
    store.delete(name("a"))
    assert blob.exists() and b"one" not in snapshot(store.root).values()
    store.delete(name("b"))
    assert not snapshot(store.root)


def test_a_failed_write_leaves_the_old_model_whole(weights, tmp_path, monkeypatch):
    store = Store(tmp_path / "store")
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
    store, scandir = Store(tmp_path / "store"), os.scandir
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
    store = Store(tmp_path / "store")
    make(store, "good", weights)
    make(store, "bad", parent="good")
    (store.root / "manifests/registry.ollama.ai/library/bad/latest").write_text("{")
    assert [model.name.model for model in store.all()] == ["good"]
    store.delete(name("bad"))
    with pytest.raises(NotFoundError):
        store.get(name("bad"))


@pytest.mark.parametrize(
    "text", ["..", "../m", "a/../m", "m:..", "a/b/c/d", "/m", "m\0", "a\\b", "m\n"]
)
def test_a_name_cannot_leave_the_store(text):
    with pytest.raises(RequestError, match="invalid model name"):
        name(text)

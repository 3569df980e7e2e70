"""A store in the layout of today's Ollama is read in place, and shared safely."""

import json

import pytest

from wherry.errors import NotFoundError
from wherry.store.create import CreateRequest, create
from wherry.store.names import ModelName

from support.ggufs import random_llama, scripted_llama, split
from support.ollama_store import LIST_TYPE, OllamaStore, listing, reference
from support.server import Server, digest, user
from support.stores import store_at

name = ModelName.parse


@pytest.fixture
def theirs(tmp_path):
    return OllamaStore(tmp_path / ".ollama/models")


def weights_of(store, text):
    return store.get(name(text)).weights_path.read_bytes()


def test_every_form_of_name_is_read_and_the_new_tree_wins(theirs):
    a, b = (theirs.manifest(("model", data)) for data in (b"a", b"b"))
    theirs.name("link", a)
    theirs.name("link", b, "registry.ollama.ai", "manifests")
    theirs.name("copy", a, is_link=False)
    theirs.name("port", a, "example.test%3a5000")
    theirs.name("alias", a, "ollama.com", "manifests")
    entry = theirs.name("pruned", gone := theirs.manifest(("model", b"c")))
    theirs.name("pruned", a, "registry.ollama.ai", "manifests")
    # A link now dangles. A copy cannot, so it is taken away.
    entry.resolve().unlink()
    theirs.name("alias", listing(reference(gone, "ggml")))
    store, names = (
        store_at(theirs.root),
        ["alias", "copy", "example.test:5000/library/port", "link", "pruned"],
    )
    assert sorted((str(m.name), m.digest) for m in store.all()) == [
        (f"{text}:latest", digest(a)[7:]) for text in names
    ]
    assert {weights_of(store, text) for text in [*names, "ollama.com/library/LINK"]} == {b"a"}


def test_a_lists_child_is_chosen_by_its_runner_among_those_that_are_here(theirs):
    mlx = theirs.blob(theirs.manifest(("tensor", b"mlx")))
    ggml = theirs.manifest(("model", b"ggml"), runner="ggml")
    llamacpp = theirs.blob(theirs.manifest(("model", b"llamacpp")))
    children = (
        reference(mlx, "mlx", "safetensors"),
        json.loads(ggml),
        reference(llamacpp, "llamacpp"),
    )
    theirs.name("m", listing(*children))
    for chosen, runner in ((llamacpp, "llamacpp"), (ggml, "ggml")):
        (model,) = store_at(theirs.root).all()
        assert (model.digest, model.runner) == (digest(chosen)[7:], runner)
        theirs.path(llamacpp).unlink(missing_ok=True)


def test_removing_or_replacing_a_name_takes_both_entries_and_only_its_own_blobs(theirs, tmp_path):
    shared = random_llama(tmp_path / "m.gguf", width=64).read_bytes()
    gguf, mlx = (theirs.blob(theirs.manifest(x)) for x in (("model", shared), ("tensor", b"mlx")))
    theirs.name("kept", listing(reference(gguf, "ggml"), reference(mlx, "mlx", "safetensors")))
    store, before = store_at(theirs.root), set((theirs.root / "blobs").iterdir())
    for text in ("gone", "replaced"):
        own = theirs.manifest(("model", shared), ("system", text.encode()), ("tensor", b"mlx"))
        new, _ = theirs.name(text, own), theirs.name(text, own, "ollama.com", "manifests")
    store.delete(name("gone"))
    create(store, name("replaced"), CreateRequest(parent="kept", system="new"), lambda _: None)
    assert store.get(name("replaced")).system == "new" and not new.is_symlink()
    with pytest.raises(NotFoundError):
        store.get(name("gone"))
    store.delete(name("replaced"))
    # A copy keeps the other runner's model, since the first name may be removed next.
    store.copy(name("kept"), name("copy"))
    store.delete(name("kept"))
    left = set((theirs.root / "blobs").iterdir())
    assert left <= before and {theirs.path(data) for data in (b"mlx", mlx, gguf, shared)} <= left
    store.delete(name("copy"))
    assert not any((theirs.root / "blobs").iterdir())


def test_a_model_made_from_a_pulled_one_holds_no_copy_of_its_manifests(theirs):
    document = json.loads(theirs.manifest(("model", b"a")))
    document["layers"].append(theirs.layer(LIST_TYPE, listing()))
    theirs.name("m", json.dumps(document).encode(), "registry.ollama.ai", "manifests")
    create(store := store_at(theirs.root), name("new"), CreateRequest(parent="m"), lambda _: None)
    assert [layer.kind for layer in store.get(name("new")).manifest.layers] == ["model"]


def test_borrowed_models_answer_everywhere_and_their_store_is_not_touched(
    theirs, smol_gguf, tmp_path
):
    from support.clients import anthropic_client, openai_client

    real = theirs.blob(
        theirs.manifest(("model", smol_gguf.read_bytes()), ("params", b'{"temperature":0}'))
    )
    theirs.name(
        "smol", listing(reference(b"absent", "mlx", "safetensors"), reference(real, "llamacpp"))
    )
    parts = split(scripted_llama(tmp_path / "whole", ["in ", "parts"]), tmp_path / "parts", 4)
    shards = [(kind, part.read_bytes()) for kind in ("model", "draft") for part in parts]
    theirs.name("split", theirs.manifest(*shards, context_length=99))
    theirs.name("mlx", theirs.manifest(("tensor", b"mlx"), runner="mlx"))
    before, question = theirs.contents(), "What is the capital of France?"
    with Server(tmp_path / "server", HOME=str(tmp_path), OLLAMA_MODELS="") as server:
        listed, asked = server.stored(), {"model": "smol", "messages": [user(question)]}
        answers = [
            server.cli("run", "smol", question).stdout.decode(),
            server.chat(**asked)["message"]["content"],
            openai_client(server.url).chat.completions.create(**asked).choices[0].message.content,
            openai_client(server.url).responses.create(model="smol", input=question).output_text,
            anthropic_client(server.url).messages.create(**asked, max_tokens=20).content[0].text,
        ]
        assert all("Paris" in answer for answer in answers)
        reply = server.generate("split")
        assert reply["response"] == "in parts" and "warnings" not in reply
        assert "FROM split:latest" in server.ok("/api/show", model="split")["modelfile"]
        assert server.generate(server.create("split", quantize="Q8_0"))["response"] == "in parts"
        assert "MLX" in server.refusal("/api/generate", model="mlx", prompt="x")
        shown = server.ok("/api/show", model="smol")
    assert theirs.contents() == before
    assert (listed["smol"]["digest"], listed["smol"]["capabilities"]) == (
        digest(real)[7:],
        shown["capabilities"],
    )
    keys = ("runner", "context_length", "embedding_length")
    assert {
        text: [entry["details"].get(key) for key in keys] for text, entry in listed.items()
    } == {
        "smol": ["llamacpp", 8192, 576],
        "split": ["ggml", 99, 32],
        "mlx": ["mlx", None, None],
    }

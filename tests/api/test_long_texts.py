"""Embedding texts that are longer than the model's window."""

import json

import numpy as np
import pytest
import sentence_transformers

import wherry

from support.clients import openai_client

START = "The minutes of the meeting were read and approved. " * 30
TEXTS = [START + "Volcanoes erupt lava and ash. " * 90, START + "Bake the bread with yeast. " * 90]


@pytest.fixture(scope="module")
def library(minilm_folder):
    return sentence_transformers.SentenceTransformer(str(minilm_folder), device="cpu")


def test_all_of_a_text_counts_on_every_way_in(server, minilm, minilm_gguf):
    reply = server.ok("/api/embed", model=minilm, input=TEXTS)
    vectors = reply["embeddings"]
    assert np.dot(*vectors) < 0.5 and not reply.keys() & {"warnings", "prompt_truncated_count"}
    by_openai = openai_client(server.url).embeddings.create(model=minilm, input=TEXTS[0])
    older = np.array(server.ok("/api/embeddings", model=minilm, prompt=TEXTS[0])["embedding"])
    piped = json.loads(server.cli("run", minilm, stdin=TEXTS[0]).stdout)
    with wherry.load(minilm_gguf) as model:
        (own,) = model.embed(TEXTS[:1])
        with pytest.raises(wherry.WherryError, match="too long"):
            model.embed(TEXTS, truncate=False)
        assert np.dot(*model.embed(TEXTS, truncate=True)) == pytest.approx(1)
    for other in (by_openai.data[0].embedding, older / np.linalg.norm(older), piped, own):
        assert other == pytest.approx(vectors[0], abs=1e-6)


def test_the_vector_is_the_mean_of_overlapping_windows_by_their_tokens(server, minilm, library):
    words = ["ship"] * 200 + ["bread"] * 200 + ["music"] * 100
    windows = [words[:254], words[223:477], words[446:]]
    rows = library.encode(list(map(" ".join, windows)), output_value="token_embeddings")
    wanted = sum(len(w) * part.mean(0).numpy() for w, part in zip(windows, rows, strict=True))
    reply = server.ok("/api/embed", model=minilm, input=" ".join(words))
    assert np.dot(reply["embeddings"][0], wanted) / np.linalg.norm(wanted) > 0.9999
    assert reply["prompt_eval_count"] == sum(map(len, rows))


def test_truncate_cuts_as_sentence_transformers_does_or_refuses(server, minilm, library):
    text = "Ships sail. " * 70 + TEXTS[0]
    reply = server.ok("/api/embed", model=minilm, input=text, truncate=True)
    assert np.dot(reply["embeddings"][0], library.encode(text)) > 0.9999
    assert reply["prompt_eval_count"] == 256 and reply["prompt_truncated_count"]
    assert "256 tokens" in server.refusal("/api/embed", model=minilm, input=text, truncate=False)
    tiny = {"input": "a " * 70_000, "options": {"num_ctx": 3}}
    assert "windows" in server.refusal("/api/embed", 413, model=minilm, **tiny)


@pytest.mark.parametrize("route", ["/api/embed", "/v1/embeddings"])
@pytest.mark.parametrize("dimensions", [-1, 385])
def test_dimensions_outside_the_models_width_are_refused(server, minilm, route, dimensions):
    refusal = server.refusal(route, model=minilm, input="x", dimensions=dimensions)
    assert "from 1 to the model's 384" in refusal

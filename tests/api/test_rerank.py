import pytest
import torch
import transformers

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "A wherry is a light rowing boat. [SEP] " * 90,
    "",
]


@pytest.fixture(scope="module")
def reranker(server, ms_marco_folder):
    folder = server.folder / "reranker"
    folder.mkdir()
    (folder / "Modelfile").write_text(f"FROM {ms_marco_folder}")
    assert server.cli("create", "reranker", "-f", folder / "Modelfile").returncode == 0
    return "reranker"


@pytest.mark.parametrize("route", ["/api/rerank", "/v1/rerank"])
def test_scores_agree_with_transformers(server, reranker, ms_marco_folder, route):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ms_marco_folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ms_marco_folder)
    settings = {"padding": True, "truncation": True, "split_special_tokens": True}
    pairs = tokenizer([QUERY] * 4, DOCUMENTS, return_tensors="pt", **settings)
    with torch.no_grad():
        wanted = model(**pairs).logits[:, 0]
    reply = server.ok(route, model=reranker, query=QUERY, documents=DOCUMENTS, truncate=True)
    assert [found["index"] for found in reply["results"]] == wanted.argsort(
        descending=True
    ).tolist()
    for found in reply["results"]:
        assert found["logit"] == pytest.approx(wanted[found["index"]].item(), abs=0.02)
        assert found["relevance_score"] == pytest.approx(
            wanted[found["index"]].sigmoid().item(), abs=1e-3
        )
        assert found["document"] == {"text": DOCUMENTS[found["index"]]}
    assert reply["usage"]["total_tokens"] == pairs.attention_mask.sum()
    assert "tokens were cut" in reply["warnings"][0]


def test_its_choices_and_refusals(server, reranker, minilm):
    asked = {"model": reranker, "query": QUERY, "documents": [{"text": t} for t in DOCUMENTS]}
    (best,) = server.ok("/v1/rerank", **asked, top_n=1, return_documents=False)["results"]
    assert best["index"] == 1 and "document" not in best
    assert server.ok("/api/rerank", **asked | {"documents": []})["results"] == []
    assert server.ok("/api/show", model=reranker)["capabilities"] == ["rerank"]
    assert "too long" in server.refusal("/api/rerank", **asked, truncate=False)
    assert "query is empty" in server.refusal("/api/rerank", **asked | {"query": ""})
    assert "cross-encoder" in server.refusal("/v1/rerank", **asked | {"model": minilm})
    assert "/api/rerank" in server.refusal("/api/generate", model=reranker, prompt="x")
    assert "embeddings" in server.refusal("/api/embed", model=reranker, input="x")


def test_a_long_document_scores_as_its_best_window(server, reranker):
    filler = "A wherry is a light rowing boat. " * 100
    asked = {"model": reranker, "query": QUERY, "documents": [filler, filler + DOCUMENTS[1]]}
    reply = server.ok("/api/rerank", **asked)
    best, other = reply["results"]
    assert best["index"] == 1 and best["logit"] > other["logit"] + 5 and "warnings" not in reply
    assert "truncate" in server.refusal("/api/rerank", **asked | {"query": filler})

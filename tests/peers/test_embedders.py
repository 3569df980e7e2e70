"""Embedders and rerankers of other families than plain BERT, on text in many scripts."""

import shutil

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import wherry
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

from support.checkpoints import converted, random_checkpoint
from support.families import EMBEDDERS
from support.llama_cpp import llama_server

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    "The ferryman kept two boats at the foot of the stairs.",
    "  Un café à Zürich,\tund die STRASSE ﬁndet ①½ Ｆｅｈｌｅｒ.\r\n",
    "Паромщик держал две лодки. Ο βαρκάρης είχε δύο βάρκες.",
    "كان لدى الملاح قاربان. לאיש המעבורת היו שתי סירות",
    "渡し守は二艘の舟を持っていた。船夫有两条船。사공은 배가 두 척 있었다.",
    "मल्लाह के पास दो नावें थीं। คนแจวเรือมีเรือสองลำ 🦊⛵ e\u0301\u200b𓀀𓀁",
    "word " * 100,
]


@pytest.mark.parametrize(
    "name", [MULTILINGUAL, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
)
def test_real_weights_give_sentence_transformers_vectors(name, download, built):
    reference = sentence_transformers.SentenceTransformer(str(download(name)))
    tokenizer = Tokenizer(open_gguf(path := built(name, "F16")).metadata)
    for text in TEXTS:
        ours = tokenizer.opening + tokenizer.encode_document(text) + tokenizer.closing
        assert ours == reference.tokenizer.encode(text)
    with wherry.load(path) as model:
        vectors = np.array(model.embed(TEXTS))
    cosines = (vectors * reference.encode(TEXTS, normalize_embeddings=True)).sum(1)
    print(name, cosines.min())
    assert cosines.min() > 0.9999


def test_control_tokens_in_a_document_are_text(built):
    tokenizer = Tokenizer(open_gguf(built(MULTILINGUAL, "F16")).metadata)
    assert tokenizer.decode(tokens := tokenizer.encode_document("a <s> b</s>")) == "a <s> b</s>"
    assert min(tokens) > 3


def xlm_roberta(folder, download, **settings):
    """Random weights, around the real tokenizer."""
    own = EMBEDDERS["xlm-roberta"][1] | {"vocab_size": 250002, "hidden_size": 48, "eos_token_id": 2}
    model = random_checkpoint(folder, "xlm-roberta", **own | settings)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(download(MULTILINGUAL) / name, folder)
    return model


@pytest.mark.parametrize("pooling", [None, "cls", "mean"], ids=["xlm-roberta", "cls", "mean"])
def test_a_reranker_scores_as_in_transformers(pooling, tmp_path, download, minilm_folder):
    settings = {"head": "ForSequenceClassification", "num_labels": 1}
    if pooling:
        settings |= EMBEDDERS["modern-bert"][1] | {"vocab_size": 30522}
        model = random_checkpoint(tmp_path, "modernbert", **settings, classifier_pooling=pooling)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(minilm_folder / name, tmp_path)
    else:
        model = xlm_roberta(tmp_path, download, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    with torch.no_grad():
        pairs = (torch.tensor([tokenizer.encode(TEXTS[0], text)]) for text in TEXTS)
        wanted = [model(pair).logits.item() for pair in pairs]
    with wherry.load(converted(tmp_path, tmp_path / "model.gguf")) as ours:
        found = {each.index: each.logit for each in ours.rerank(TEXTS[0], TEXTS)}
    assert found == pytest.approx(dict(enumerate(wanted)), abs=0.01)


@pytest.mark.parametrize("family", ["xlm-roberta", "modern-bert"])
def test_llama_cpp_gives_the_same_vector_on_our_file(family, tmp_path, download):
    if family == "xlm-roberta":
        xlm_roberta(tmp_path, download, head="")
    else:
        random_checkpoint(tmp_path, "modernbert", head="", **EMBEDDERS[family][1])
    path, text = converted(tmp_path, tmp_path / "model.gguf"), TEXTS[0] + " " + TEXTS[2]
    with llama_server(path, "--embeddings") as http:
        answer = http.post("/v1/embeddings", json={"input": text})
    assert answer.is_success, answer.text
    with wherry.load(path) as ours:
        assert np.dot(answer.json()["data"][0]["embedding"], ours.embed([text])[0]) > 0.9995

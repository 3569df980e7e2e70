import re

import numpy as np
import pytest

from support.checkpoints import converted, random_checkpoint, transformers_logits
from support.ggufs import scripted_llama

TEXT = "A wherry carries people\r\nacross a river, for a fare. " * 3


def logprobs_of(model, tokens, context):
    """Each token's row comes from the first window that reaches it."""
    rows = {}
    for start in range(0, len(tokens), context // 2):
        logits = np.asarray(transformers_logits(model, tokens[start : start + context]), float)
        for n, row in enumerate(logits[:-1], start + 1):
            rows.setdefault(n, row - np.log(np.exp(row).sum()))
    return np.array([rows[n] for n in range(1, len(tokens))])


def test_it_gives_the_figures_of_transformers(server, tmp_path):
    import torch

    theirs = random_checkpoint(tmp_path / "fine", "llama")
    fine = server.create(converted(tmp_path / "fine", tmp_path / "fine.gguf"))
    tokens = server.ok("/api/tokenize", model=fine, text=TEXT.replace("\r", ""), add_special=True)[
        "tokens"
    ]
    reference = logprobs_of(theirs, tokens, 120)
    with torch.no_grad():
        for weight in theirs.model.layers.parameters():
            weight.copy_((weight * 32).round() / 32)
    theirs.save_pretrained(tmp_path / "fine")
    coarse, own = (
        converted(tmp_path / "fine", tmp_path / "coarse.gguf"),
        logprobs_of(theirs, tokens, 120),
    )
    (tmp_path / "text").write_bytes(TEXT.encode("utf-8-sig"))
    done = server.cli("perplexity", coarse, tmp_path / "text", "--against", fine, "--ctx", 120)
    shown = done.stdout.decode()
    assert f"over {len(tokens) - 1} tokens" in shown, done.stderr

    def figure(label):
        return float(re.search(rf"{re.escape(str(label))} +([\d.]+)", shown)[1])

    for label, rows in ((coarse, own), (fine, reference)):
        loss = -rows[range(len(rows)), tokens[1:]].mean()
        assert figure(label) == pytest.approx(np.exp(loss), rel=2e-3)
    divergence = (np.exp(reference) * (reference - own)).sum(1).mean()
    assert figure("KL divergence") == pytest.approx(divergence, rel=0.02) and divergence > 1e-3
    agreement = 100 * (own.argmax(1) == reference.argmax(1)).mean()
    assert figure("same top token") == pytest.approx(agreement, abs=2) and agreement < 99


def test_what_cannot_be_measured_is_refused(server, smol, minilm, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text(TEXT)
    other = scripted_llama(tmp_path / "other.gguf", ["a"])
    for arguments, clue in (
        ((other, "empty"), b"too little text"),
        ((other, "absent"), b"absent cannot be used"),
        ((minilm, "text"), b"does not support"),
        ((other, "text", "--against", smol), b"different tokens"),
    ):
        done = server.cli("perplexity", *arguments, cwd=tmp_path)
        assert done.returncode == 1 and clue in done.stderr, done.stderr

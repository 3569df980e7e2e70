"""Perplexity as llama-perplexity defines it, on the text of Python's language reference.

python -m support.perplexity MODEL.gguf [CHUNKS]    (from tests/) prints ours beside theirs
"""

import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from wherry.engine.sampler import log_softmax
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

from support.shared import PEERS
from support.stepping import cpu_backend, graph_of, last_outputs, roomy_capacity

CONTEXT = 256
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:100_000]


def our_losses(path, chunks):
    """Each chunk's mean loss. It starts afresh, and its second half is scored."""
    tokenizer, graph, losses = Tokenizer(open_gguf(path).metadata), graph_of(path), []
    tokens = tokenizer.with_start(tokenizer.encode(TEXT))
    with closing(cpu_backend(graph, roomy_capacity(graph))) as backend:
        for start in range(0, chunks * CONTEXT, CONTEXT):
            chunk = tokenizer.opening + tokens[start + len(tokenizer.opening) : start + CONTEXT]
            logits = last_outputs(backend, graph, chunk, CONTEXT // 2)
            pairs = zip(logits, chunk[CONTEXT // 2 + 1 :], strict=False)
            losses.append(np.mean([-log_softmax(row)[token] for row, token in pairs], dtype=float))
    return losses


def perplexity(losses):
    return float(np.exp(np.mean(losses)))


def their_perplexity(path, chunks):
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(TEXT)
        text.flush()
        sizes = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", chunks]
        flags = ["-m", path, "-f", text.name, *sizes, "--no-escape"]
        command = [PEERS / "tools/bin/llama-perplexity", *map(str, flags)]
        # The tool does not wait for its logging thread, so a busy machine may cut its output short.
        for _ in range(3):
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            if found := re.search(r"Final estimate: PPL = ([\d.]+) ", done.stdout + done.stderr):
                return float(found[1])
    raise AssertionError(f"llama-perplexity gave no estimate: {done.stderr[-2000:]}")


if __name__ == "__main__":
    model, count = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 8
    ours, theirs = perplexity(our_losses(model, count)), their_perplexity(model, count)
    print(f"wherry {ours:.4f}  llama.cpp {theirs:.4f}")

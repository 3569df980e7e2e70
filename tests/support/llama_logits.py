"""Saves llama.cpp's logits for a GGUF file and some tokens. It runs in the peers' environment."""

import json
import sys

import llama_cpp
import numpy as np

if __name__ == "__main__":
    path, out, tokens, context = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
    model = llama_cpp.Llama(path, n_ctx=context, logits_all=True, n_threads=1)
    model.eval(tokens)
    np.save(out, model.scores[: len(tokens)])

"""Small graphs that no family has."""

from dataclasses import replace

import numpy as np

from wherry.graph import ops
from wherry.graph.builder import GraphBuilder
from wherry.protocol.step import FullHistory, SlidingWindow
from wherry.weights.gguf_file import GgufFile
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

from support.ggufs import random_rows
from support.matmuls import floats
from support.stepping import graph_from


def experts_graph(tokens, used, format):
    random, routing = np.random.default_rng(tokens), ops.Routing(12, used, False)
    stored = random_rows(random, format.type_id, 12 * 32, 256)
    matrix = Weight("matrix", format, (12, 32, 256), stored.tobytes())
    x, scores = random.normal(size=(tokens, 256)), random.normal(size=(tokens, 12))
    # One that no token wants, and one that all do.
    scores[:, 4], scores[:, 7] = -9, 9
    bias, scales = floats(random.normal(size=(12, 32))), floats(random.normal(size=12))
    given = [ops.Embed(ops.Tensor(len(a.T)), floats(a.astype(np.float16))) for a in (x, scores)]
    rows, results = (ops.Tensor(width, ops.Rows.EXPERT_TOKENS) for width in (256, 32))
    return graph_from(
        [
            *given,
            ops.MoeDispatch(rows, given[0].out, given[1].out, routing),
            ops.Linear(results, rows, matrix, bias, routing=routing, expert_scales=scales),
            ops.MoeCombine(ops.Tensor(32), results, routing),
        ]
    )


def three_group_graph():
    """It has a recurrent layer, one with a sliding window, and one that sees all."""
    random = np.random.default_rng(0)
    shapes = {"token_embd": (200, 32), "mix": (96, 32), "conv": (96, 4), "gate": (1, 32)}
    shapes |= {f"{part}{n}": (32 * (1 + n), 32) for part in "qkv" for n in (0, 1)}
    shapes |= {"o0": (32, 32), "o1": (32, 64)}
    weights = {
        f"{name}.weight": replace(floats(random.normal(0, 0.3, shape)), name=name)
        for name, shape in shapes.items()
    }
    metadata = Metadata({"general.architecture": "toy", "toy.context_length": 1024}, "toy")
    g = GraphBuilder(GgufFile(metadata, {}, weights), "f16")
    x = g.token_embeddings(32)
    gate, rate = g.linear("gate", x), floats(np.array([-0.2]))
    mixed = g.causal_conv1d("conv", g.linear("mix", x))
    x = g.add(x, g.gated_delta_net(mixed, gate, gate, rate, rate, 32))
    for n, kind in enumerate((SlidingWindow(20), FullHistory())):
        q, k, v = (g.linear(f"{part}{n}", x) for part in "qkv")
        mixed = g.attention(q, k, v, ops.KeyValueCache(f"cache{n}", 1 + n, 32, kind))
        x = g.add(x, g.linear(f"o{n}", mixed))
    g.output("logits", x)
    return g.finish()

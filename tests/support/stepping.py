"""Drives a back end directly."""

from dataclasses import replace

import numpy as np

from wherry.backends.cpu.backend import CpuBackend
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.processor import chosen_isa
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.tuning import Choices
from wherry.backends.reference import ReferenceBackend, merits
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.ops import Rows
from wherry.graph.stages import Stage
from wherry.models import build_graph
from wherry.protocol.step import PAGE_TOKENS, Capacity, Chunk, PageTable, Step, whole_row
from wherry.system.cores import cores
from wherry.weights.gguf_file import open_gguf


def engine_config(**changes):
    return replace(EngineConfig.from_env(), **changes)


def graph_of(path, kv_format="f16"):
    return build_graph(open_gguf(path), kv_format)


def graph_from(made, groups=()):
    """One layer of ops. The first one's rows can be given, and the last one's are returned."""
    name = "logits" if made[-1].out.rows is Rows.OUTPUTS else "embeddings"
    return Graph((tuple(made),), {"embeddings": made[0].out}, {name: made[-1].out}, 1024, groups)


def graph_up_to(graph, kind):
    """The start of a graph, as far as its first op of that kind."""
    end = next(n for n, op in enumerate(graph.ops) if isinstance(op, kind))
    return graph_from(graph.ops[: end + 1], graph.cache_groups[:1])


def cpu_backend(graph, capacity, threads=None, isa=None, tuning=None):
    compiler = Compiler(isa or chosen_isa(), engine_config().cache_folder)
    pool = ThreadPool(compiler, [threads or cores().physical])
    backend = CpuBackend(graph, capacity, pool, [Stage("cpu", graph.ops)])
    if tuning:
        backend.choose(Choices(pool.threads, pool.threads, tuning))
    return backend


def roomy_capacity(graph, context=1024, step_tokens=128):
    pages = context // PAGE_TOKENS + 1
    size = 4 * pages * sum(group.page_bytes for group in graph.cache_groups)
    return Capacity(step_tokens, step_tokens, 8, context, size)


def all_outputs(backend, graph, tokens, chunk_size=128):
    """A row for each token. The pages are used in reverse, so that their order must be read."""
    pages = list(reversed(range(len(tokens) // PAGE_TOKENS + 1)))
    tables, rows = [PageTable(0, pages) for _ in graph.cache_groups], []
    is_long = len(tokens) > (graph.long_after or len(tokens))
    for start in range(0, len(tokens), chunk_size):
        part = tokens[start : start + chunk_size]
        backend.submit(Step([Chunk(part, start, tables, len(part), long_rope=is_long)]))
        rows.append(np.array([whole_row(row) for row in backend.collect()]))
    return np.concatenate(rows)


def last_outputs(backend, graph, tokens, count):
    """In two steps, of which the first has no output."""
    pages, half = range(len(tokens) // PAGE_TOKENS + 1), len(tokens) // 2
    tables = [PageTable(0, pages) for _ in graph.cache_groups]
    for chunk in (Chunk(tokens[:half], 0, tables), Chunk(tokens[half:], half, tables, count)):
        backend.submit(Step([chunk]))
        rows = np.array([whole_row(row) for row in backend.collect()])
    return rows


def cpu_outputs(graph, tokens, chunk_size=128, **settings):
    backend = cpu_backend(graph, roomy_capacity(graph, max(1024, len(tokens))), **settings)
    try:
        return all_outputs(backend, graph, tokens, chunk_size)
    finally:
        backend.close()


def relative_error(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def agree(found, wanted, tolerance, routed=None):
    """Whether the median row is within the tolerance, and every row within three times that.

    Where two experts all but tie, rounding may choose the other. `routed` is the graph and the
    tokens, the last of which gave these rows. A row is excused only for such a tie of its own.
    """
    errors = np.array([relative_error(*rows) for rows in zip(found, wanted, strict=True)])
    off = np.flatnonzero(~(errors < 3 * tolerance))
    print("the errors' quantiles:", np.quantile(errors, [0, 0.5, 0.9, 1]), "off:", off, errors[off])
    if len(off) and routed:
        margins = router_margins(*routed)[-len(errors) :]
        print("their routers' margins:", margins[off])
        off = off[(margins[off] > tolerance) | ~np.isfinite(errors[off])]
    return bool(np.median(errors) < tolerance) and not len(off)


def router_margins(graph, tokens):
    """For each token, the least lead of a chosen expert over the next, as a share of the scores."""
    margins = [np.full(len(tokens), np.inf)]

    class Watched(ReferenceBackend):
        def _route(self, op, scores):
            ranked, routing = -np.sort(-merits(op, scores)), op.routing
            lead = ranked[:, routing.used - 1] - ranked[:, routing.used]
            margins.append(lead / np.linalg.norm(scores, axis=1))
            super()._route(op, scores)

    all_outputs(Watched(graph), graph, tokens, len(tokens))
    return np.min(margins, axis=0)

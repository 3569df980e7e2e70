"""The graph in plain NumPy: the oracle that the other back ends are tested against."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wherry.backends.adapters import low_rank_product
from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.ops import KeyValueCache, Op, Tensor
from wherry.protocol.step import CACHE_BLOCK, PAGE_TOKENS, Chunk, CopyPage, Floats, MovePage, Step
from wherry.weights.tensor import Weight

_erf = np.vectorize(math.erf, [np.float32])


def _sigmoid(x: Floats) -> Floats:
    return np.asarray((1 + np.tanh(x / 2)) / 2, np.float32)


_ACTIVATIONS: dict[ops.ActivationKind, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "capped_silu": lambda x: x.clip(max=7) * _sigmoid(1.702 * x.clip(max=7)),
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "tanh": np.tanh,
    "relu_squared": lambda x: x.clip(0) ** 2,
}
_Page = dict[ops.Cache, Floats]


class ReferenceBackend:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weights: dict[Weight, Floats] = {}
        self._pages: dict[tuple[int, int], _Page] = {}
        self._output = np.empty((0, graph.output.width), np.float32)

    def submit(self, step: Step) -> None:
        for edit in step.edits:
            if isinstance(edit, CopyPage):
                source = self._pages[edit.group, edit.source]
                self._pages[edit.group, edit.target] = {k: v.copy() for k, v in source.items()}
            elif (page := self._pages.pop(edit[:2], None)) and isinstance(edit, MovePage):
                self._pages[edit.group, edit.target] = page
        self._output = np.concatenate([self._run(chunk) for chunk in step.chunks])

    def collect(self) -> Floats:
        return self._output

    def close(self) -> None:
        self._weights.clear()

    def _run(self, chunk: Chunk) -> Floats:
        values: dict[Tensor, Floats] = {}
        for op in self._graph.ops:
            values[op.out] = np.asarray(self._evaluate(op, values, chunk), np.float32)
        return values[self._graph.output]

    def _evaluate(self, op: Op, values: dict[Tensor, Floats], chunk: Chunk) -> object:
        match op:
            case ops.Embed():
                return self._embed(op, chunk)
            case ops.Norm():
                x = values[op.x].reshape(-1, op.out.width // op.weight.columns, op.weight.columns)
                x = x - x.mean(-1, keepdims=True) if op.bias else x
                x = (
                    x
                    / np.sqrt(np.mean(x * x, -1, keepdims=True) + op.epsilon)
                    * self._floats(op.weight)
                )
                return (x + self._floats(op.bias) if op.bias else x).reshape(-1, op.out.width)
            case ops.Linear() if len(op.weight.shape) > 2 and not op.routing:
                x = values[op.x].reshape(-1, op.heads, op.weight.columns)
                y = np.einsum("thi,hoi->tho", x, self._floats(op.weight)) * op.scale
                return y.reshape(-1, op.out.width)
            case ops.Linear(routing=None):
                y = values[op.x] @ self._floats(op.weight).T * op.scale
                y = y + self._floats(op.bias) if op.bias else y
                if chunk.adapter:
                    y += low_rank_product(self._graph, chunk.adapter.packed, op, values[op.x])
                return y + values[op.residual] if op.residual else y
            case ops.Linear():
                experts = self._experts.ravel()
                y = (self._floats(op.weight)[experts] @ values[op.x][..., None])[..., 0]
                y = y * self._floats(op.expert_scales)[experts, None] if op.expert_scales else y
                return y + self._floats(op.bias)[experts] if op.bias else y
            case ops.MoeDispatch():
                self._route(op, values[op.scores])
                return values[op.x].repeat(op.routing.used, 0)
            case ops.MoeCombine():
                assignments = values[op.x].reshape(*self._shares.shape, -1)
                return (assignments * self._shares[..., None]).sum(1)
            case ops.CausalConv1d():
                return self._causal_conv1d(op, values[op.x], chunk)
            case ops.GatedDeltaNet():
                return self._gated_delta_net(op, values, chunk)
            case ops.Mamba2():
                return self._mamba2(op, values, chunk)
            case ops.JoinHeads():
                sides = (op.left, op.right)
                parts = [values[t].reshape(-1, op.heads, t.width // op.heads) for t in sides]
                return np.concatenate(parts, -1).reshape(-1, op.out.width)
            case ops.Clamp():
                return values[op.x].clip(op.low, op.high)
            case ops.Slice():
                return values[op.x][:, op.start : op.start + op.out.width]
            case ops.Rope():
                return _rope(op, values[op.x], chunk)
            case ops.Attention():
                return self._attention(op, values, chunk)
            case ops.Activation():
                times = values[op.times] if op.times else np.float32(1)
                times = times.clip(-7, 7) + 1 if op.times and op.kind == "capped_silu" else times
                return _ACTIVATIONS[op.kind](values[op.x] * op.before) * times * op.after
            case ops.Add():
                return values[op.left] + values[op.right]
            case ops.SelectRows():
                return values[op.x][len(chunk.tokens) - chunk.outputs :]
            case _:
                raise ops.unknown_op(op, "reference")

    def _embed(self, op: ops.Embed, chunk: Chunk) -> Floats:
        tokens = list(chunk.tokens)
        for at, given in chunk.embeddings:
            tokens[at : at + len(given)] = [0] * len(given)
        ids = {"token": tokens, "position": _positions(chunk), "token_type": chunk.token_types}
        rows = op.table.rows_at(list(ids[op.by])) * np.float32(op.scale)
        for at, given in chunk.embeddings if op.out in self._graph.input_columns else ():
            rows[at : at + len(given)] = given[:, self._graph.input_columns[op.out]]
        return rows

    def _floats(self, weight: Weight) -> Floats:
        if weight not in self._weights:
            self._weights[weight] = weight.floats()
        return self._weights[weight]

    def _route(self, op: ops.MoeDispatch, scores: Floats) -> None:
        routing = op.routing
        self._experts = np.argsort(-merits(op, scores), 1, kind="stable")[:, : routing.used]
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights = _sigmoid(scores) if routing.is_sigmoid else weights / weights.sum(1)[:, None]
        chosen = np.take_along_axis(weights, self._experts, 1)
        self._shares = chosen / (chosen.sum(1, keepdims=True) + 1e-20 if routing.normalizes else 1)

    def _states(self, state: ops.State, chunk: Chunk) -> Iterator[Floats]:
        """The state to change in place, for each token in turn."""
        group = self._graph.group_of(state)
        pages = [self._pages.setdefault((group, n), {}) for n in chunk.tables[group].pages]
        if chunk.start == 0:
            pages[0][state] = np.zeros(state.floats, np.float32)
        yield from [pages[0][state]] * (len(chunk.tokens) - chunk.drafts)
        if chunk.drafts:
            pages[1][state] = pages[0][state].copy()
            yield from [pages[1][state]] * chunk.drafts

    def _causal_conv1d(self, op: ops.CausalConv1d, x: Floats, chunk: Chunk) -> Floats:
        sums = np.empty_like(x)
        for token, state in enumerate(self._states(op.state, chunk)):
            window = np.vstack([state.reshape(-1, op.x.width), x[token]])
            sums[token], state[:] = (window * self._floats(op.taps).T).sum(0), window[1:].ravel()
        sums = sums + self._floats(op.bias) if op.bias else sums
        return sums * _sigmoid(sums) if op.has_silu else sums

    def _mamba2(self, op: ops.Mamba2, values: dict[Tensor, Floats], chunk: Chunk) -> Floats:
        count, heads, size = len(chunk.tokens), op.steps.width, op.state_size
        x = values[op.x][:, : op.out.width].reshape(count, heads, -1)
        both = values[op.x][:, op.out.width :].reshape(count, 2, op.groups, size)
        b, c = both.repeat(heads // op.groups, 2).swapaxes(0, 1)
        steps = np.logaddexp(0, values[op.steps] + self._floats(op.biases))
        out = x * self._floats(op.skips)[:, None]
        for t, flat in enumerate(self._states(op.state, chunk)):
            state = flat.reshape(heads, -1, size)
            state *= np.exp(steps[t] * self._floats(op.rates))[:, None, None]
            state += np.einsum("h,hp,hn->hpn", steps[t], x[t], b[t])
            out[t] += np.einsum("hpn,hn->hp", state, c[t])
        return out.reshape(count, -1) * _ACTIVATIONS["silu"](values[op.gate])

    def _gated_delta_net(
        self, op: ops.GatedDeltaNet, values: dict[Tensor, Floats], chunk: Chunk
    ) -> Floats:
        heads, size = op.alpha.width, op.size
        x = values[op.x].reshape(len(chunk.tokens), -1, size)
        units = x / np.sqrt((x * x).sum(-1, keepdims=True) + ops.DELTA_EPSILON)
        own = np.arange(heads) // op.repeats % op.key_heads
        queries, keys = (units[:, n + own] for n in (0, op.key_heads))
        paces = np.logaddexp(0, values[op.alpha] + self._floats(op.biases))
        decays, shares = np.exp(paces * self._floats(op.rates)), _sigmoid(values[op.beta])
        out = np.empty((len(x), heads, size), np.float32)
        for t, flat in enumerate(self._states(op.state, chunk)):
            state = flat.reshape(heads, size, size)
            state *= decays[t, :, None, None]
            gap = x[t, -heads:] - np.einsum("hk,hkv->hv", keys[t], state)
            state += np.einsum("hk,hv,h->hkv", keys[t], gap, shares[t])
            out[t] = np.einsum("hk,hkv->hv", queries[t], state) / math.sqrt(size)
        return out.reshape(len(x), -1)

    def _slots(self, cache: KeyValueCache, chunk: Chunk, indexes: range) -> Iterator[Floats]:
        """A view of the key and value at each index."""
        group = self._graph.group_of(cache)
        table = chunk.tables[group]
        for index in indexes:
            number, slot = divmod(index, PAGE_TOKENS)
            page = self._pages.setdefault((group, table.pages[number - table.first]), {})
            if cache not in page:
                page[cache] = np.zeros((PAGE_TOKENS, 2, cache.heads, cache.head_size), np.float32)
            yield page[cache][slot]

    def _attention(self, op: ops.Attention, values: dict[Tensor, Floats], chunk: Chunk) -> Floats:
        cache, count, end = op.cache, len(values[op.queries]), chunk.start + len(chunk.tokens)
        if not count:
            return np.empty((0, op.out.width), np.float32)
        new = range(end - count, end)
        if op.keys:
            fresh = _as_stored(np.stack([values[op.keys], values[op.values or op.keys]], 1), cache)
            for slot, pair in zip(self._slots(cache, chunk, new), fresh, strict=True):
                slot[:] = pair.reshape(slot.shape)

        seen = range(max(0, new.start - op.window + 1), new.stop)
        stored = np.stack(list(self._slots(cache, chunk, seen)))
        keys, past = stored[:, 0].transpose(1, 2, 0), stored[:, 1].transpose(1, 0, 2)
        queries = values[op.queries].reshape(count, cache.heads, -1, cache.head_size)
        scores = queries.transpose(1, 2, 0, 3) @ keys[:, None] * op.scale
        age = np.subtract.outer(np.array(new), np.array(seen))
        scores = np.tanh(scores / op.cap) * op.cap if op.cap else scores
        if op.position_bias:
            table = self._floats(op.position_bias)
            scores += table[:, table.shape[1] // 2 - age].reshape(scores.shape)
        is_seen = age >= -op.ahead
        for block in chunk.blocks if op.blocks else ():
            inside, keys_inside = np.isin(new, block), np.isin(seen, block)
            is_seen[inside] = keys_inside | is_seen[inside] * (op.blocks is ops.Blocks.SEEN)
        scores = np.where(is_seen & (age < op.window), scores, -np.inf)
        peaks = scores.max(-1, keepdims=True)
        sinks = self._floats(op.sinks).reshape(cache.heads, -1, 1, 1) if op.sinks else -np.inf
        weights = np.exp(scores - peaks)
        totals = weights.sum(-1, keepdims=True) + np.exp(sinks - peaks)
        mixed: Floats = weights / totals @ past[:, None, :, : cache.value_size]
        return mixed.transpose(2, 0, 1, 3).reshape(count, -1)


def merits(op: ops.MoeDispatch, scores: Floats) -> Floats:
    """The numbers by which experts are chosen."""
    routing = op.routing
    scores = _sigmoid(scores) if routing.is_sigmoid else scores
    scores = scores + op.bias.floats() if op.bias else scores
    groups = scores.reshape(len(scores), routing.groups, -1).copy()
    best = np.sort(groups)[..., -1 - routing.is_sigmoid :].sum(-1)
    ranks = np.argsort(np.argsort(-best, kind="stable"))
    groups[ranks >= routing.groups_used] = -np.inf
    return groups.reshape(scores.shape)


def _as_stored(values: Floats, cache: KeyValueCache) -> Floats:
    if cache.format == "f16":
        return values.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    heads = values.reshape(-1, cache.head_size).copy()
    for start in range(0, cache.head_size, CACHE_BLOCK):
        block = heads[:, start : start + CACHE_BLOCK]
        step = np.abs(block).max(1, keepdims=True).clip(1e-30) / 127
        block[:] = np.rint(block / step) * step.clip(0, 65504).astype(np.float16)
    return heads.reshape(values.shape)


def _positions(chunk: Chunk) -> Sequence[int]:
    return chunk.positions or range(chunk.start, chunk.start + len(chunk.tokens))


def _rope(op: ops.Rope, x: Floats, chunk: Chunk) -> Floats:
    rope_config, pairs = op.rope_config, len(op.rope_config.frequencies)
    own = slice(len(chunk.tokens) - len(x), None)
    positions = np.array(_positions(chunk))[own]
    frequencies = np.array(rope_config.short_and_long, np.float32)[int(chunk.long_rope)]
    along = np.array([_positions(chunk), *(chunk.grid or [_positions(chunk)] * 2)], np.float32)
    angles = along[list(rope_config.axes or [0] * pairs)].T[own] * frequencies
    scales = np.array(rope_config.scales, np.float32)[positions // rope_config.scale_span, None]
    cos, sin = ((scales * turn(angles))[:, None] for turn in (np.cos, np.sin))
    if rope_config.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    heads = x.reshape(len(x), op.out.width // op.head_size, op.head_size)
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return rotated.reshape(x.shape)

"""Builds a graph from a file's tensors, checking every shape before a kernel can see it."""

from collections import Counter

from wherry.errors import ModelFileError
from wherry.graph import ops
from wherry.graph.fusion import fuse_residuals
from wherry.graph.ops import (
    ActivationKind,
    Graph,
    KeyValueCache,
    Op,
    Pooling,
    Rotation,
    Rows,
    Tensor,
)
from wherry.step import CacheFormat, CacheGroup, Retention
from wherry.weights.formats import RUNNABLE, BlockFormat, FloatFormat
from wherry.weights.gguf_file import GgufFile
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened, widening_notes

# Files from Ollama's registry may bundle vision, audio and draft tensors with the text model.
_OTHER_MODELS = ("v.", "mm.", "a.", "mtp.")
# Larger heads would not fit the attention kernel's stack, and no model has them.
_MAX_HEAD_SIZE, _MAX_SHARING = 1024, 128


class GraphBuilder:
    """Methods take a tensor's GGUF name without `.weight`, and use its `.bias` if there is one."""

    def __init__(self, file: GgufFile, cache_format: CacheFormat) -> None:
        self.cache_format = cache_format
        self.metadata = file.metadata.under(file.architecture)
        self.pooling: Pooling | None = None
        self._weights = {name: widened(weight) for name, weight in file.weights.items()}
        self._unused = {name for name in file.weights if not name.startswith(_OTHER_MODELS)}
        self._ops: list[Op] = []

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._weights

    def weight(self, name: str, *shape: int | None) -> Weight:
        """The tensor of that full name. None in `shape` allows any size."""
        weight = self._weights.get(name)
        if weight is None:
            raise self.metadata.damaged(f"it lacks the tensor {name}")
        if len(shape) != len(weight.shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, weight.shape, strict=True)
        ):
            expected = ", ".join(str(size or "any") for size in shape)
            raise self.metadata.damaged(f"{name} has shape {list(weight.shape)}, not [{expected}]")
        if not isinstance(weight.format, FloatFormat | BlockFormat):
            raise ModelFileError(
                f"{self.metadata.source} stores {name} as {weight.format.name}, which wherry "
                f"cannot run; use a file in {', '.join(format.name for format in RUNNABLE)}"
            )
        self._unused.discard(name)
        return weight

    def embed(self, name: str, width: int) -> Tensor:
        return self._add(ops.Embed(Tensor(width), self.weight(f"{name}.weight", None, width)))

    def embed_position(self, name: str, width: int) -> Tensor:
        table = self.weight(f"{name}.weight", None, width)
        if table.rows < self.metadata.size("context_length"):
            raise self.metadata.damaged(f"{name} is shorter than its context")
        return self._add(ops.Embed(Tensor(width), table, "position"))

    def embed_segment(self, name: str, width: int) -> Tensor:
        return self._add(
            ops.Embed(Tensor(width), self.weight(f"{name}.weight", None, width), "segment")
        )

    def layer_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        gain, bias = (self.weight(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return self._add(ops.Norm(_like(x), x, gain, epsilon, bias))

    def rms_norm(self, name: str, x: Tensor, epsilon: float, width: int | None = None) -> Tensor:
        gain = self.weight(f"{name}.weight", width or x.width)
        return self._add(ops.Norm(_like(x), x, gain, epsilon))

    def linear(self, name: str, x: Tensor, width: int | None = None) -> Tensor:
        weight = self.weight(f"{name}.weight", width, x.width)
        bias = self.weight(f"{name}.bias", weight.rows) if f"{name}.bias" in self._weights else None
        gain = (
            self.weight(f"{name}.scale", 1).floats().item()
            if f"{name}.scale" in self._weights
            else 1.0
        )
        # It serves engines that round activations to four bits too.
        self._unused.discard(f"{name}.input_scale")
        return self._add(ops.Linear(Tensor(weight.rows, x.rows), x, weight, bias, gain=gain))

    def rope(self, x: Tensor, head_size: int, rotation: Rotation) -> Tensor:
        return self._add(ops.Rope(_like(x), x, head_size, rotation))

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: KeyValueCache,
        causal: bool = True,
    ) -> Tensor:
        if queries.width % keys.width or queries.width > _MAX_SHARING * keys.width:
            raise self.metadata.damaged("its query heads do not divide among its key heads")
        if cache.head_size % 2 or cache.head_size > _MAX_HEAD_SIZE:
            raise self.metadata.damaged(f"its heads have the impossible size {cache.head_size}")
        scale = cache.head_size**-0.5
        return self._add(ops.Attention(_like(queries), queries, keys, values, cache, scale, causal))

    def activation(self, kind: ActivationKind, x: Tensor, times: Tensor | None = None) -> Tensor:
        return self._add(ops.Activation(_like(x), x, kind, times))

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return self._add(ops.Add(_like(left), left, right))

    def pick_outputs(self, x: Tensor) -> Tensor:
        return self._add(ops.PickOutputs(Tensor(x.width, Rows.OUTPUTS), x))

    def finish(self) -> Graph:
        """The graph whose output is the last tensor made."""
        if self._unused:
            raise ModelFileError(
                f"{self.metadata.source} has tensors that its family does not use, such as "
                f"{min(self._unused)}, so its answers would be wrong; use a plain model"
            )
        sizes: Counter[Retention] = Counter()
        for cache in dict.fromkeys(cache for op in self._ops for cache in op.parts(KeyValueCache)):
            sizes[cache.retention] += cache.page_bytes
        groups = tuple(CacheGroup(retention, size) for retention, size in sizes.items())
        context_length = self.metadata.size("context_length")
        notes = widening_notes(weight for op in self._ops for weight in op.parts(Weight))
        fused = tuple(fuse_residuals(self._ops))
        return Graph(fused, context_length, groups, self.pooling, notes)

    def _add(self, op: Op) -> Tensor:
        self._ops.append(op)
        return op.out


def _like(x: Tensor) -> Tensor:
    return Tensor(x.width, x.rows)

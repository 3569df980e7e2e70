"""Named quantizations: which format each tensor of a model gets."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from wherry.errors import RequestError
from wherry.weights.formats import (
    BF16,
    F16,
    F32,
    FP8,
    MXFP4,
    NVFP4,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Format,
)
from wherry.weights.gguf_file import GgufFile
from wherry.weights.tensor import Weight

# For rows that are not a whole number of blocks.
_FALLBACKS: dict[Format, Format] = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
# The formats in which checkpoints come quantized, and their values of `general.file_type`.
_IMPORTED: dict[Format, int] = {FP8: FP8.type_id, MXFP4: 38, NVFP4: 39}
# Small, and easily hurt or read as floats by other engines.
_KEPT_EXACT = (
    "position_embd.weight",
    "token_types.weight",
    "gate_inp.weight",
    "conv1d.weight",
    "shortconv.conv.weight",
    "attn_rel_b.weight",
    *("ssm_a", "ssm_d", "ssm_norm.weight"),
    ".bias",
)


class Recipe(NamedTuple):
    name: str
    # The value of `general.file_type`.
    file_type: int
    usual: Format
    # Matrices whose format is settled, by name.
    kept: Mapping[str, Format] = MappingProxyType({})

    def format_for(self, name: str, shape: tuple[int, ...], names: Collection[str]) -> Format:
        """`names` are all of the model's tensors."""
        if len(shape) < 2 or name.endswith(_KEPT_EXACT):
            return F32
        if name in self.kept:
            return self.kept[name]
        wanted = self._preferred(name, names) if self.usual is Q4_K else self.usual
        choices = (wanted, _FALLBACKS.get(wanted, F16), F16)
        return next(format for format in choices if shape[-1] % format.block == 0)

    def _preferred(self, name: str, names: Collection[str]) -> Format:
        """llama.cpp's mixes, which spend more bits where a model is most easily hurt."""
        if name == ("output.weight" if "output.weight" in names else "token_embd.weight"):
            return Q6_K
        if not (
            match := re.fullmatch(r"blk\.(\d+)\.(attn_v|ffn_down|ffn_down_exps)\.weight", name)
        ):
            return Q4_K
        # In hybrids, only some layers have such a matrix.
        alike = sorted(
            int(other.split(".")[1])
            for other in names
            if re.fullmatch(rf"blk\.\d+\.{match[2]}\.weight", other)
        )
        layer, layers = alike.index(int(match[1])), len(alike)
        eighth = layers // 8
        if self.name == "Q4_K_S":
            return Q5_K if layer < (4 if match[2] == "attn_v" else eighth) else Q4_K
        is_outer = layer < eighth or layer >= 7 * layers // 8
        return Q6_K if is_outer or (layer - eighth) % 3 == 2 else Q4_K


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("Q4_K_S", 14, Q4_K),
        Recipe("Q4_K_M", 15, Q4_K),
        Recipe("Q6_K", 18, Q6_K),
        Recipe("Q8_0", 7, Q8_0),
        Recipe("FP8", FP8.type_id, FP8),
        Recipe("F16", 1, F16),
        Recipe("BF16", 32, BF16),
        Recipe("F32", 0, F32),
    )
}


def recipe_named(name: str) -> Recipe:
    if recipe := RECIPES.get({"Q4_K": "Q4_K_M", "FP16": "F16"}.get(name.upper(), name.upper())):
        return recipe
    raise RequestError(f"wherry cannot quantize to {name!r}; choose one of {', '.join(RECIPES)}")


def recipe_as_quantized(weights: Mapping[str, Weight]) -> Recipe | None:
    """Keeps every matrix as it is, under the name of the main format. None if all are floats."""
    sizes: Counter[Format] = Counter()
    for weight in weights.values():
        if weight.format in _IMPORTED:
            sizes[weight.format] += weight.rows * weight.columns
    if not sizes:
        return None
    [(main, _)] = sizes.most_common(1)
    return Recipe(main.name, _IMPORTED[main], main, {n: w.format for n, w in weights.items()})


def quantization_level(file: GgufFile) -> str:
    import gguf  # Slow to import, and only needed when a model is created.

    names = {known.value: known.name.split("_", 1)[-1] for known in gguf.LlamaFileType}
    names[FP8.type_id] = FP8.name
    largest = max(file.weights.values(), key=lambda weight: weight.size, default=None)
    draft = largest.format.name if largest else "unknown"
    return names.get(file.metadata.integer("general.file_type", -1), draft)

"""Reads from a checkpoint's config how its weights are quantized."""

from typing import NamedTuple

from wherry.errors import ModelFileError
from wherry.weights.formats import FP8, MXFP4, NVFP4, Format
from wherry.weights.metadata import Metadata
from wherry.weights.scaled import Tile


class Quantization(NamedTuple):
    # Empty if all the weights are floats.
    formats: frozenset[Format] = frozenset()
    # The tiles of an FP8 matrix that may share a scale, besides a row and the whole matrix.
    tiles: frozenset[Tile] = frozenset()


_UNTILED_FP8 = Quantization(frozenset({FP8}))
_NVFP4 = Quantization(frozenset({NVFP4}))
_MODELOPT_ALGORITHMS = {
    "FP8": _UNTILED_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _UNTILED_FP8,
    "FP8_PB_WO": Quantization(frozenset({FP8}), frozenset({Tile(128, 128)})),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_COMPRESSED_LAYOUTS = (
    *("float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision"),
)


def declared_quantization(config: Metadata, modelopt_file: Metadata) -> Quantization:
    """The scheme in config.json or hf_quant_config.json. One that cannot be imported is refused."""
    key = "quantization_config" if "quantization_config" in config else "compression_config"
    settings = config.nested(key)
    method = settings.text("quant_method", "")
    if not method or method.startswith("modelopt"):
        if "quantization" in modelopt_file:
            return _modelopt(modelopt_file.nested("quantization"))
        if method or "quant_algo" in settings:
            return _modelopt(settings)
    if not settings.values:
        return Quantization()
    match method:
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "fp8" | "fbgemm_fp8":
            if (kind := settings.text("fmt", "e4m3")) != "e4m3":
                raise _unsupported(settings, f"8-bit floats of the kind {kind}")
            return _fp8(settings, settings.items("weight_block_size", int, []))
        case "mxfp4":
            return Quantization(frozenset({MXFP4}))
    raise _unsupported(settings, method or "a method that it does not name")


def _modelopt(settings: Metadata) -> Quantization:
    if "quant_algo" not in settings:
        return Quantization()
    algorithm = settings.text("quant_algo")
    if algorithm == "MIXED_PRECISION":
        layers = settings.nested("quantized_layers")
        return _together([_modelopt(layers.nested(name)) for name in layers.values])
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise _unsupported(settings, f"ModelOpt's {algorithm}")
    found = _MODELOPT_ALGORITHMS[algorithm]
    if found is _NVFP4 and (group := settings.size("group_size", NVFP4.group)) != NVFP4.group:
        raise _unsupported(settings, f"4-bit floats in groups of {group}")
    if found.tiles and "group_size" in settings:
        return _fp8(settings, [settings.size("group_size")] * 2)
    return found


def _compressed_tensors(settings: Metadata) -> Quantization:
    if settings.nested("transform_config").values:
        raise _unsupported(settings, "rotations (transform_config)")
    if (sparsity := settings.nested("sparsity_config").text("format", "dense")) != "dense":
        raise _unsupported(settings, f"the sparse layout {sparsity}")
    groups = settings.nested("config_groups")
    schemes = [groups.nested(name).nested("weights") for name in groups.values]
    found = _together([_compressed_weights(scheme) for scheme in schemes if scheme.values])
    if found.formats and (layout := settings.text("format")) not in _COMPRESSED_LAYOUTS:
        raise _unsupported(settings, f"the layout {layout!r} of compressed-tensors")
    return found


def _compressed_weights(scheme: Metadata) -> Quantization:
    bits, kind = scheme.size("num_bits"), scheme.text("type", "int")
    if kind != "float" or bits not in (4, 8):
        raise _unsupported(scheme, f"{kind}{bits} weights")
    if not scheme.flag("symmetric", True):
        raise _unsupported(scheme, "zero points")
    group = scheme.integer("group_size", 0)
    if bits == 4:
        if group != NVFP4.group:
            raise _unsupported(scheme, f"4-bit floats in groups of {group}")
        return _NVFP4
    return _fp8(scheme, [1, group] if group > 0 else scheme.items("block_structure", int, []))


def _fp8(settings: Metadata, sides: list[int]) -> Quantization:
    if not sides:
        return _UNTILED_FP8
    if len(sides) != 2 or min(sides) < 1 or sides[1] % FP8.block:
        raise _unsupported(settings, f"FP8 in blocks of {' by '.join(map(str, sides))}")
    return Quantization(frozenset({FP8}), frozenset({Tile(*sides)}))


def _together(parts: list[Quantization]) -> Quantization:
    return Quantization(
        frozenset(format for part in parts for format in part.formats),
        frozenset(tile for part in parts for tile in part.tiles),
    )


def _unsupported(settings: Metadata, scheme: str) -> ModelFileError:
    return ModelFileError(
        f"{settings.source} says that the model is quantized with {scheme}, which wherry cannot "
        "read; use its unquantized, FP8 or NVFP4 checkpoint, or a GGUF file"
    )

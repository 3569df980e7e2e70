"""Writes a GGUF file, converting one tensor at a time."""

import struct
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

import gguf
import numpy as np

from wherry.errors import ModelFileError
from wherry.system.cores import cores
from wherry.weights.formats import Format
from wherry.weights.quantize import SLAB, encode
from wherry.weights.tensor import Bytes, Weight, decode

_Type = gguf.GGUFValueType
_TYPES = {bool: _Type.BOOL, int: _Type.UINT32, float: _Type.FLOAT32, str: _Type.STRING}


class Output(NamedTuple):
    name: str
    source: Weight
    format: Format


def write_gguf(
    path: Path,
    values: Mapping[str, object],
    known_types: Mapping[str, tuple[int, ...]],
    tensors: Sequence[Output],
    report: Callable[[int, int], None],
) -> None:
    """`report` gets the source bytes done and their total."""
    writer = gguf.GGUFWriter(path, str(values["general.architecture"]))
    for key, value in values.items():
        if key not in ("general.architecture", "general.alignment") and value != []:
            types = [_Type(n) for n in known_types.get(key) or _usual_types(value)]
            writer.add_key_value(key, value, *types)
    for name, source, format in tensors:
        row_bytes = format.row_bytes(source.columns)
        # Given a shape in weights, the package needs no more of a format than its id.
        kind = cast(gguf.GGMLQuantizationType, format.type_id)
        writer.add_tensor_info(
            name, source.shape, np.dtype(np.float32), source.rows * row_bytes, kind
        )
    done, total = 0, sum(tensor.source.size for tensor in tensors)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except (struct.error, OverflowError) as error:
        raise ModelFileError(
            f"one of the model's settings is out of range ({error}); download the model again"
        ) from None
    finally:
        writer.close()
    # The package would write these through NumPy, whose errors do not say that a disk is full.
    with path.open("ab") as file, ThreadPoolExecutor(cores().physical) as pool:
        file.write(bytes(-file.tell() % writer.data_alignment))
        for tensor in tensors:
            report(done, total)
            file.write(np.ascontiguousarray(_converted(tensor, pool)).data)
            file.write(bytes(-file.tell() % writer.data_alignment))
            tensor.source.release(range(tensor.source.rows))
            done += tensor.source.size
    report(total, total)


def _usual_types(value: object) -> tuple[int, ...]:
    if isinstance(value, bytes):
        return _Type.ARRAY, _Type.UINT8
    if isinstance(value, list):
        return _Type.ARRAY, _Type.INT32 if type(value[0]) is int else _TYPES[type(value[0])]
    return (_TYPES[type(value)],)


def _converted(tensor: Output, pool: ThreadPoolExecutor) -> Bytes:
    source = tensor.source
    stored = source.raw()
    if tensor.format == source.format:
        return stored
    result = np.empty((source.rows, tensor.format.row_bytes(source.columns)), np.uint8)
    step = max(1, SLAB // source.columns)

    def convert(start: int) -> None:
        rows = decode(stored[start : start + step], source.format)
        if not np.isfinite(rows).all():
            raise ModelFileError(
                f"{source.name} holds values that are not numbers; download it again"
            )
        result[start : start + step] = encode(rows, tensor.format)

    list(pool.map(convert, range(0, source.rows, step)))
    return result

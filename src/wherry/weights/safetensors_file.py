"""Maps a safetensors file's tensors."""

import json
import mmap
from pathlib import Path

from safetensors import SafetensorError, safe_open

from wherry.errors import ModelFileError
from wherry.system.files import refuse_lfs_pointer
from wherry.weights.formats import BF16, F16, F32, Format
from wherry.weights.tensor import Weight

# The parts of quantized matrices, which mean nothing until they are joined.
U8, F8_E4M3, F8_E8M0 = (Format(name, -1, 1, 1) for name in ("U8", "F8_E4M3", "F8_E8M0"))
_FORMATS = {format.name: format for format in (F32, F16, BF16, U8, F8_E4M3, F8_E8M0)}


def open_safetensors(path: Path, label: str) -> dict[str, Weight]:
    refuse_lfs_pointer(path, label)
    try:
        # The library checks that the header is sound and that every tensor lies inside the file.
        with safe_open(path, "numpy"), path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (SafetensorError, OSError) as error:
        raise ModelFileError(
            f"{label} is truncated or is not a safetensors file ({error}); download it again"
        ) from None
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: Weight(
            name,
            _FORMATS.get(entry["dtype"], Format(entry["dtype"], -1, 1, 0)),
            tuple(entry["shape"]) or (1,),
            data,
            start + entry["data_offsets"][0],
        )
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }

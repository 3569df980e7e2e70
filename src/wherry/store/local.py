"""Models that lie outside the store: a GGUF file, or a folder of GGUF parts or safetensors."""

import re
from collections.abc import Iterable
from pathlib import Path

from wherry.errors import ModelFileError
from wherry.models import build_graph
from wherry.store.blobs import digest_of, digest_of_bytes
from wherry.store.checkpoint import Checkpoint, checkpoint_files
from wherry.store.convert import CONVERTER_VERSION, check_config
from wherry.store.peft import PEFT_FILES, TENSORS
from wherry.system.disk_cache import DiskCache
from wherry.system.files import refuse_lfs_pointer
from wherry.weights.gguf_file import open_gguf

_PART = re.compile(r"(.*)-\d{5}(-of-\d{5}\.gguf)")
# A model that has its draft head inside says MTP in capitals.
_SIDE_FILE = re.compile("(?i:mmproj)|imatrix|mtp-|eagle3-|dflash-|dspark-")


def is_side_file(name: str) -> bool:
    """True if a GGUF file's name is that of a projector, an importance matrix or a draft head."""
    return bool(_SIDE_FILE.search(name))


def projector_among(names: Iterable[str]) -> str | None:
    """The projector to use, of those that are published with a model: the fastest."""
    found = [name for name in names if re.search(r"(?i)mmproj[^/]*\.gguf$", name)]
    kinds = "q8_0", "[^b]f16", "bf16", ""
    return next((n for kind in kinds for n in sorted(found) if re.search(f"(?i){kind}", n)), None)


def model_files(path: Path) -> dict[str, Path]:
    """A model's files, by the names that /api/create takes. What is plainly unusable is refused."""
    if not path.exists():
        raise ModelFileError(f"{path} does not exist; check the path")
    if path.is_file() and path.suffix == ".safetensors":
        if path.name not in (files := model_files(path.parent)):
            raise ModelFileError(
                f"{path} is not among the weights of the model in its folder; give that folder, or "
                "put the file in one of its own as model.safetensors"
            )
        return files
    if path.is_dir():
        found = {
            p.relative_to(path).as_posix(): p for p in (*path.iterdir(), *path.glob("[1-3]_*/*"))
        }
        if files := {name: found[name] for name in checkpoint_files(found)}:
            for file in files.values():
                refuse_lfs_pointer(file, str(file))
            check_config(Checkpoint(files, str(path)))
            Checkpoint(files, str(path)).require_tokenizer()
            return files
        ggufs = sorted(
            p for p in found.values() if p.suffix == ".gguf" and not is_side_file(p.name)
        )
        # A whole file goes before its parts.
        ggufs = [
            p for p in ggufs if not (m := _PART.fullmatch(p.name)) or f"{m[1]}.gguf" not in found
        ]
        if ggufs and (projector := projector_among(found)):
            ggufs.append(found[projector])
    elif part := _PART.fullmatch(path.name):
        siblings = ((p, _PART.fullmatch(p.name)) for p in sorted(path.parent.iterdir()))
        ggufs = [p for p, other in siblings if other and other.groups() == part.groups()]
    else:
        ggufs = [path]
    if not ggufs:
        raise ModelFileError(
            f"{path} holds neither safetensors nor GGUF weights; check the path, or save a model "
            "that is in .bin files as model.safetensors"
        )
    for gguf in ggufs:
        open_gguf(gguf)
    return {gguf.name: gguf for gguf in ggufs}


def adapter_files(path: Path) -> dict[str, Path]:
    """An adapter's files: those of a PEFT folder, or one GGUF file."""
    folder = path.parent if path.name in PEFT_FILES else path
    files = {name: folder / name for name in PEFT_FILES} if folder.is_dir() else {path.name: path}
    if (
        folder.is_dir()
        and len(ggufs := list(folder.glob("*.gguf"))) == 1
        and not files[TENSORS].exists()
    ):
        files = {ggufs[0].name: ggufs[0]}
    for file in files.values():
        if not file.is_file():
            raise ModelFileError(
                f"{file} does not exist; give a GGUF file, or a folder in which PEFT has saved "
                "safetensors"
            )
        refuse_lfs_pointer(file, str(file))
    return files


def check_runnable(files: dict[str, Path]) -> None:
    """Spares the copy of a large file that cannot run."""
    if len(files) == 1:
        build_graph(open_gguf(next(iter(files.values()))))


def known_digest(path: Path, cache_folder: Path) -> str:
    """A file's digest, which is remembered while it is unchanged, since hashing takes seconds."""
    # A store's blob is named by it.
    if re.fullmatch("sha256-[0-9a-f]{64}", path.name):
        return path.name.replace("-", ":")
    stat = path.stat()
    identity = (
        f"{path.resolve()!r} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    )
    cache = DiskCache(cache_folder / "digests")
    return cache.get_or_make(identity, lambda: digest_of(path).encode()).decode()


def local_name(path: Path, digests: dict[str, str]) -> str:
    """The name under which files are imported. It changes with them, and with their converter."""
    title = path.resolve().name.removesuffix(".gguf")
    model = re.sub(r"[^\w.-]+", "-", title, flags=re.ASCII).strip(".-")[:80] or "model"
    inputs = repr(sorted(digests.items())) + str(CONVERTER_VERSION) * bool(
        checkpoint_files(digests)
    )
    return f"local/{model}:{digest_of_bytes(inputs.encode())[7:15]}"

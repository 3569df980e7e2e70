"""Chooses among a Hugging Face repository's files by a model's tag."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from wherry.errors import NotFoundError, RequestError
from wherry.store.checkpoint import checkpoint_files
from wherry.store.local import is_side_file, projector_among
from wherry.store.names import ModelName
from wherry.weights.recipes import RECIPES, recipe_named

_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0", "F16", "BF16")
_PART = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)


def gguf_sets(paths: list[str], tag: str) -> dict[str, list[str]]:
    """Each model's files, by their stem. A whole file goes before its parts."""
    sets: dict[tuple[int, str], list[str]] = defaultdict(list)
    for path in sorted(paths):
        file_name = PurePosixPath(path).name
        if (part := _PART.search(path)) and (file_name == tag or not is_side_file(file_name)):
            sets[int(part[1] or 0), path[: part.start()]].append(path)
    return {
        stem: files
        for (count, stem), files in sorted(sets.items(), reverse=True)
        if len(files) == (count or 1)
    }


def choose(name: ModelName, paths: list[str]) -> tuple[list[str], str | None]:
    """The files to fetch for the name's tag, and the quantization to convert them to."""
    ggufs = dict(sorted(gguf_sets(paths, name.tag).items()))
    is_default, projectors = has_no_tag(name), [*filter(None, [projector_among(paths)])]
    for tag in _PREFERRED if is_default else [_PART.sub("", name.tag)]:
        if stem := _tagged(tag, ggufs):
            return ggufs[stem] + projectors, None
    if (checkpoint := checkpoint_files(paths)) and (
        is_default or not ggufs or name.tag.upper() in RECIPES
    ):
        return checkpoint, recipe_named("Q8_0" if is_default else name.tag).name
    if is_default and len(ggufs) == 1:
        return next(iter(ggufs.values())) + projectors, None
    if not ggufs:
        raise RequestError(
            f"{name} holds neither safetensors nor a whole GGUF model; choose another, or give a "
            "file's name as the tag"
        )
    tags = ", ".join(tag_of(stem, ggufs) for stem in ggufs)
    raise NotFoundError(f"{name} not found; end the name with a colon and one of {tags}")


def has_no_tag(name: ModelName) -> bool:
    return name.tag.lower() == "latest"


def tag_of(stem: str, stems: Collection[str]) -> str:
    """The shortest ending that chooses this set of files."""
    endings = (stem[mark.end() :] for mark in reversed(list(re.finditer("[-./]", stem))))
    return next((tag for tag in endings if _tagged(tag, stems) == stem), stem)


def _tagged(tag: str, stems: Iterable[str]) -> str | None:
    ending = re.compile(rf"(^|[-_./]){re.escape(tag)}$", re.IGNORECASE)
    return min(filter(ending.search, sorted(stems)), key=len, default=None)

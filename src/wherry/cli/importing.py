"""Brings local files and Modelfiles to the server."""

from collections.abc import Iterator
from pathlib import Path

from wherry.cli.client import Client, Json
from wherry.cli.progress import Show, progress
from wherry.config import expand_home
from wherry.errors import NotFoundError, RequestError
from wherry.store.local import adapter_files, check_runnable, known_digest, local_name, model_files
from wherry.store.modelfile import Modelfile, parse_modelfile
from wherry.store.names import ModelName
from wherry.system.files import as_path, read_at_most

_PIECE_BYTES = 4 << 20


def create(client: Client, name: str, file: Path | None, quantize: str | None) -> None:
    ModelName.parse(name)
    path, modelfile = _read_modelfile(file)
    body = {"model": name, "quantize": quantize, **modelfile.fields}
    sources = {("from", "files"): modelfile.source, ("draft", "draft_files"): body.pop("draft", "")}
    adapter = body.pop("adapter", "")
    others = {
        "files": model_files(path.parent / expand_home(modelfile.projector))
        if modelfile.projector
        else {},
        "adapters": adapter_files(path.parent / expand_home(adapter)) if adapter else {},
    }
    with progress() as show:
        for (as_name, as_files), given in sources.items():
            source = path.parent / expand_home(given)
            if given and (as_path(given) or source.exists()):
                files = model_files(source)
                show({"status": "gathering model components"})
                body[as_files] = _digests(client, files)
                _upload(client, files, body[as_files], show)
            elif given:
                body[as_name] = given
        for field, files in others.items():
            if files:
                body[field] = body.get(field, {}) | _digests(client, files)
                _upload(client, files, body[field], show)
        for status in client.stream("/api/create", body):
            show(status)


def imported(client: Client, path: Path) -> str:
    """The name of the model that these files make. They are imported only the first time."""
    files = model_files(path)
    check_runnable(files)
    digests = _digests(client, files)
    name = local_name(path, digests)
    if all(entry["name"] != name for entry in client.call("GET", "/api/tags")["models"]):
        with progress() as show:
            show({"status": f"importing {path} as {name}"})
            _upload(client, files, digests, show)
            for status in client.stream("/api/create", {"model": name, "files": digests}):
                show(status)
    return name


def _read_modelfile(given: Path | None) -> tuple[Path, Modelfile]:
    path = given or Path("Modelfile")
    path = path / "Modelfile" if path.is_dir() else path
    if not given and not path.exists() and any(Path().glob("*.safetensors")):
        return path, Modelfile(".")
    try:
        with path.open("rb") as file:
            if (start := file.read(4)) == b"GGUF":
                raise RequestError(f"{path} is a model; give a Modelfile with the line FROM {path}")
            return path, parse_modelfile(start + read_at_most(file))
    except OSError as error:
        raise RequestError(
            f"{path} cannot be read ({error.strerror}); name a Modelfile with -f"
        ) from None


def _digests(client: Client, files: dict[str, Path]) -> dict[str, str]:
    return {name: known_digest(path, client.config.cache_folder) for name, path in files.items()}


def _upload(client: Client, files: dict[str, Path], digests: Json, show: Show) -> None:
    for name, path in files.items():
        try:
            client.call("HEAD", f"/api/blobs/{digests[name]}")
        except NotFoundError:
            client.upload(digests[name], _pieces(name, path, show))


def _pieces(name: str, path: Path, show: Show) -> Iterator[bytes]:
    total = path.stat().st_size
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
            show({"status": f"copying {name}", "total": total, "completed": file.tell()})

"""Makes a stored model from uploaded files or from another model."""

from pathlib import PurePosixPath

import msgspec

from wherry.errors import ModelFileError, RequestError
from wherry.graph.adapters import match_adapter
from wherry.models import build_graph
from wherry.models.vision import build_tower, is_projector
from wherry.protocol.conversation import read_messages
from wherry.protocol.messages import Json
from wherry.protocol.options import RETIRED, check_option, is_option
from wherry.store.blobs import file_name
from wherry.store.checkpoint import Checkpoint, checkpoint_files
from wherry.store.convert import convert_checkpoint, convert_projector, rewrite_gguf
from wherry.store.manifest import CONFIG_TYPE, LAYER_PREFIX, Layer, Manifest
from wherry.store.modelfile import check_capability
from wherry.store.names import ModelName
from wherry.store.peft import PEFT_FILES, convert_adapter
from wherry.store.progress import WARNING, Report, Status
from wherry.store.store import Store
from wherry.store.stored import STAND_IN, StoredModel, no_weights, several_adapters
from wherry.text.go.template import GoTemplate
from wherry.text.jinja_template import JinjaSource
from wherry.text.vocabulary import check_same_tokens
from wherry.units import format_count
from wherry.weights.gguf_file import GgufFile, joined, open_gguf, open_parts
from wherry.weights.recipes import Recipe, quantization_level, recipe_named

_SERVED = ("completion", "thinking", "tools")


class CreateRequest(msgspec.Struct, kw_only=True):
    """The body of /api/create, which is also what a Modelfile says."""

    parent: str | None = msgspec.field(default=None, name="from")
    files: dict[str, str] | None = None
    adapters: dict[str, str] | None = None
    template: str | None = None
    system: str | None = None
    license: str | list[str] | None = None
    parameters: Json | None = None
    messages: list[Json] | None = None
    quantize: str | None = None
    renderer: str | None = None
    parser: str | None = None
    requires: str | None = None
    capabilities: list[str] | None = None
    # The small model that drafts tokens: a model's name, or uploaded blobs.
    draft: str | None = None
    draft_files: dict[str, str] | None = None
    draft_quantize: str | None = None

    def check(self) -> None:
        """Refuses what can be refused before any long work."""
        if not (self.parent or self.files):
            raise RequestError("give one of `from` (a model's name) and `files` (uploaded blobs)")
        if self.template:
            GoTemplate(self.template)
        if self.draft and self.draft_files:
            raise RequestError("give only one of `draft` and `draft_files`")
        for name in filter(None, (self.quantize, self.draft_quantize)):
            recipe_named(name)
        for capability in self.capabilities or ():
            check_capability(capability)
        self.checked_parameters()
        read_messages(self.messages or [])

    def checked_parameters(self) -> Json:
        given = {k: v for k, v in (self.parameters or {}).items() if v is not None}
        if unknown := [name for name in given if not is_option(name) and name not in RETIRED]:
            raise RequestError(f"{unknown[0]!r} is not a parameter; check its spelling")
        return {name: check_option(name, value) for name, value in given.items() if is_option(name)}


def create(
    store: Store, name: ModelName, request: CreateRequest, report: Report, notes: Json | None = None
) -> None:
    """`notes` go into the model's config."""
    request.check()
    with store.transaction() as store:
        model = _assembled(store, request, str(name), report)
        if request.adapters:
            model.take_adapter(request.adapters, str(name))
        if request.draft or request.draft_files:
            small = CreateRequest(
                parent=request.draft,
                files=request.draft_files,
                quantize=request.draft_quantize,
            )
            model.take_draft(_assembled(store, small, "the draft model", report), str(name))
        model.apply(request)
        for retired in set(request.parameters or ()).intersection(RETIRED):
            report(Status(f"{WARNING}the parameter {retired} is retired, and was left out"))
        for unserved in sorted(set(request.capabilities or ()).difference(_SERVED)):
            report(
                Status(f"{WARNING}the capability {unserved} is stored, but changes nothing here")
            )
        report(Status("writing manifest"))
        store.save(name, model.manifest(notes or {}))


def _assembled(store: Store, request: CreateRequest, label: str, report: Report) -> "_Assembly":
    parent = store.hold(ModelName.parse(request.parent)) if request.parent else None
    model = _Assembly(store, parent, report)
    recipe = recipe_named(request.quantize) if request.quantize else None
    if request.files:
        model.take_files(request.files, recipe, label)
    if parent and recipe:
        model.quantize(recipe, str(parent.name))
    return model


class _Assembly:
    def __init__(self, store: Store, parent: StoredModel | None, report: Report) -> None:
        self._blobs, self._report = store.blobs, report
        self._config: Json = dict(parent.config) if parent else {}
        self._parameters: Json = dict(parent.parameters) if parent else {}
        self._capabilities = parent.declared_capabilities if parent else []
        inherited = parent.manifest.model_layers if parent else []
        self._layers = [
            msgspec.structs.replace(x, parent=str(parent.name)) for x in inherited if parent
        ]

    @property
    def _weights(self) -> list[Layer]:
        return [layer for layer in self._layers if layer.kind == "model"]

    def _open(self, label: str) -> GgufFile:
        if not self._weights:
            raise no_weights(label)
        return open_parts([self._blobs.path(layer.digest) for layer in self._weights], label)

    def take_draft(self, draft: "_Assembly", label: str) -> None:
        small = draft._open("the draft model")
        check_same_tokens(small.metadata, self._open(label).metadata)
        build_graph(small)
        self._layers = [layer for layer in self._layers if layer.kind != "draft"]
        self._layers += [Layer(LAYER_PREFIX + "draft", x.digest, x.size) for x in draft._weights]

    def take_adapter(self, files: dict[str, str], label: str) -> None:
        """Takes the files of a PEFT folder, or one GGUF file."""
        base, paths = (
            self._open(label),
            {PurePosixPath(n).name: self._blobs.path(d) for n, d in files.items()},
        )
        is_peft = any(name in paths for name in PEFT_FILES)
        if any(x.kind == "adapter" for x in self._layers) or (len(files) > 1 and not is_peft):
            raise several_adapters(label)
        name, path = ("the adapter", None) if is_peft else next(iter(paths.items()))
        with self._blobs.scratch() as out:
            if is_peft:
                self._report(Status("converting the adapter"))
                convert_adapter(Checkpoint(paths, name), base, out)
            match_adapter(open_gguf(path or out, name), base, build_graph(base))
            digest = path.name.replace("-", ":") if path else self._blobs.add_file(out)
        size = self._blobs.path(digest).stat().st_size
        self._layers.append(Layer(LAYER_PREFIX + "adapter", digest, size))

    def take_files(self, files: dict[str, str], recipe: Recipe | None, label: str) -> None:
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts:
                raise RequestError(f"{str(path)!r} is not a file name; give a plain relative one")
        files = {str(PurePosixPath(name)): digest for name, digest in files.items()}
        if not checkpoint_files(files):
            ggufs = {name: digest for name, digest in files.items() if name.endswith(".gguf")}
            self.take_ggufs(ggufs or files, recipe, label)
            return
        self._require_no_weights()
        checkpoint = Checkpoint({n: self._blobs.path(d) for n, d in files.items()}, label)
        with self._blobs.scratch() as out:
            convert_checkpoint(checkpoint, recipe, out, self._report)
            self._set_weights(self._blobs.add_file(out), label)
        with self._blobs.scratch() as out:
            if convert_projector(checkpoint, self._open(label), out, self._report):
                self._set_projector(self._blobs.add_file(out), label)

    def take_ggufs(self, files: dict[str, str], recipe: Recipe | None, label: str) -> None:
        """Takes a model, perhaps in parts, or a projector, or both."""
        self._report(Status("parsing GGUF"))
        digests = {name: file_name(digest).replace("-", ":") for name, digest in files.items()}
        opened = {name: open_gguf(self._blobs.path(digest), name) for name, digest in files.items()}
        projectors = [name for name, file in opened.items() if is_projector(file)]
        parts = [file for name, file in opened.items() if name not in projectors]
        parts.sort(key=lambda part: part.metadata.integer("split.no", 0))
        if len(projectors) > 1 or len(parts) > 1 >= parts[0].metadata.integer("split.count", 1):
            raise RequestError(
                "several GGUF files were given; give one model, or its parts, and at most one "
                "projector"
            )
        if parts:
            self._require_no_weights()
            source = (file := joined(parts)).metadata.source
            if len(parts) == 1 and (not recipe or recipe.name == quantization_level(file)):
                self._set_weights(digests[source], source)
            else:
                self._rewrite(file, recipe)
        elif not self._weights:
            raise RequestError(f"{projectors[0]} is only a projector; give its model too")
        for name in projectors:
            self._set_projector(digests[name], label)

    def _require_no_weights(self) -> None:
        if self._weights:
            raise RequestError("give one of `from` (a model's name) and `files` (uploaded blobs)")

    def _set_projector(self, digest: str, label: str) -> None:
        path = self._blobs.path(digest)
        self._layers = [layer for layer in self._layers if layer.kind != "projector"]
        self._layers.append(Layer(LAYER_PREFIX + "projector", digest, path.stat().st_size))
        try:
            build_tower(open_gguf(path, label), build_graph(self._open(label)))
        except ModelFileError as error:
            self._report(Status(f"{WARNING}the model will see no pictures, since {error}"))

    def quantize(self, recipe: Recipe, label: str) -> None:
        if recipe.name != quantization_level(file := self._open(label)):
            self._rewrite(file, recipe)

    def _rewrite(self, file: GgufFile, recipe: Recipe | None) -> None:
        with self._blobs.scratch() as out:
            rewrite_gguf(file, recipe, out, self._report)
            self._set_weights(self._blobs.add_file(out), file.metadata.source)

    def apply(self, request: CreateRequest) -> None:
        template, is_conversation = request.template, bool(request.messages)
        if template is not None:
            # With that mark it would be stored as one that wherry does not run.
            self._replace("template", template.replace(STAND_IN, "").encode())
        if request.system is not None:
            self._replace("system", request.system.encode(), is_conversation)
        if is_conversation:
            self._replace("messages", msgspec.json.encode(request.messages), is_private=True)
        if parameters := self._parameters | request.checked_parameters():
            self._replace("params", msgspec.json.encode(parameters, order="sorted"))
        licenses = request.license or []
        for text in [licenses] if isinstance(licenses, str) else licenses:
            layer = self._layer(LAYER_PREFIX + "license", text.encode())
            if all(other.digest != layer.digest for other in self._layers):
                self._layers.append(layer)
        named = ("renderer", "parser", "requires")
        self._config |= {key: value for key in named if (value := getattr(request, key))}
        if declared := request.capabilities:
            self._config["capabilities"] = list(dict.fromkeys([*self._capabilities, *declared]))
        is_own_format = template and not GoTemplate(template).features.passes_through
        if is_own_format and (renderer := self._config.pop("renderer", None)):
            self._report(Status(f"using the TEMPLATE in place of the RENDERER {renderer}"))

    def manifest(self, notes: Json) -> bytes:
        files = {"type": "layers", "diff_ids": [layer.digest for layer in self._layers]}
        config = self._config | {"architecture": "amd64", "os": "linux", "rootfs": files} | notes
        layer = self._layer(CONFIG_TYPE, msgspec.json.encode(config))
        return msgspec.json.encode(Manifest(config=layer, layers=self._layers))

    def _set_weights(self, digest: str, label: str) -> None:
        path = self._blobs.path(digest)
        file = open_gguf(path, label)
        self._config |= {
            "model_format": "gguf",
            "model_family": file.architecture,
            "model_families": [file.architecture],
            "model_type": format_count(file.parameter_count),
            "file_type": quantization_level(file),
        }
        others = [layer for layer in self._layers if layer.kind != "model"]
        self._layers = [Layer(LAYER_PREFIX + "model", digest, path.stat().st_size), *others]
        try:
            build_graph(file)
            JinjaSource.of(file.metadata)
        except ModelFileError as error:
            # The file is sound, and Ollama may run it from a store that the two share.
            self._report(Status(f"{WARNING}{error}"))

    def _replace(self, kind: str, content: bytes, is_private: bool = False) -> None:
        """Replaces the layer of that kind. With no content, the parent's is only taken away."""
        self._layers = [layer for layer in self._layers if layer.kind != kind]
        if content:
            self._layers.append(self._layer(LAYER_PREFIX + kind, content, is_private))

    def _layer(self, media_type: str, content: bytes, is_private: bool = False) -> Layer:
        digest = self._blobs.add_bytes(content, is_private=is_private)
        return Layer(media_type, digest, len(content))

"""A model as it is known without loading it: its defaults, its template and its abilities."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from functools import cached_property
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from wherry.backends.estimate import MemoryEstimate
from wherry.config import EngineConfig
from wherry.errors import RequestError, WherryError
from wherry.protocol.conversation import in_place_of
from wherry.protocol.messages import Json, Message, Picture, Request, TemplateSpec
from wherry.protocol.options import Options, resolve_options
from wherry.protocol.pictures import check_count, split_at
from wherry.runner.header import Header, read_header
from wherry.runner.model_files import ModelFiles, check_adapter, estimate_memory
from wherry.store.local import projector_among
from wherry.store.stored import StoredModel, no_weights, several_adapters
from wherry.store.vendor_templates import VendorTemplate
from wherry.text.formats import (
    build_template,
    builtin_in_use,
    choose_template,
    is_better_with_tools,
)
from wherry.text.reply.syntax import Tags
from wherry.text.template import Features

_BLIND = "leave out the images, or choose a model that has a vision tower, such as gemma3"


@dataclass(frozen=True)
class ModelSpec:
    files: ModelFiles
    config: EngineConfig
    # None for a file that is run where it lies.
    stored: StoredModel | None = None
    system: str = ""
    messages: tuple[Message, ...] = ()
    parameters: Json = field(default_factory=dict)
    # Ollama's names for formats that are built into it, of the prompt and of the reply.
    renderer: str = ""
    parser: str = ""
    declared_capabilities: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: StoredModel, config: EngineConfig) -> Self:
        if not (weights := model.paths("model")):
            raise no_weights(model.name)
        return cls(
            ModelFiles.of(str(model.name), weights, model.paths("draft"), model.paths("projector")),
            config,
            model,
            model.system,
            tuple(model.messages),
            model.parameters,
            model.renderer,
            model.parser,
            tuple(model.declared_capabilities),
        )

    @classmethod
    def of_files(cls, files: dict[str, Path], label: str, config: EngineConfig) -> Self | None:
        """A model that can run where it lies: one GGUF file, and perhaps its projector."""
        projector = projector_among(files) if len(files) > 1 else None
        if len(weights := [path for name, path in files.items() if name != projector]) > 1:
            return None
        return cls(
            ModelFiles.of(label, weights, (), [files[projector]] if projector else ()), config
        )

    @property
    def label(self) -> str:
        return self.files.label

    @property
    def identity(self) -> tuple[object, ...]:
        """Models that have the same identity can share cached prompts."""
        return self.files.identity, *(path.name for path in self._adapters)

    @property
    def job_adapter(self) -> Path | None:
        """The adapter that each of its jobs must name."""
        return next(iter(self._adapters), None)

    @cached_property
    def _adapters(self) -> tuple[Path, ...]:
        return self.stored.paths("adapter") if self.stored else ()

    @cached_property
    def header(self) -> Header:
        return read_header(self.files, self.config.cache_folder)

    @property
    def go_template(self) -> str | None:
        return self.stored.go_template(bool(self.header.jinja)) if self.stored else None

    @property
    def estimate(self) -> MemoryEstimate:
        """The memory that the model needs. It raises if the model cannot run."""
        if isinstance(found := self._estimate_or_error, WherryError):
            raise found
        return found

    def require_runnable(self) -> None:
        _ = self.estimate

    def read_ahead(self) -> Self:
        """Reads all that requests will ask of the files, so that an event loop does not have to."""
        _ = self.capabilities, self._estimate_or_error
        return self

    @cached_property
    def _estimate_or_error(self) -> MemoryEstimate | WherryError:
        try:
            if len(self._adapters) > 1:
                raise several_adapters(self.label)
            if self.job_adapter:
                check_adapter(self.files, self.job_adapter)
            return estimate_memory(self.files, self.config)
        except WherryError as error:
            return error

    @cached_property
    def capabilities(self) -> list[str]:
        if self.header.encodes:
            return [self.header.encodes]
        try:
            plain, with_tools = (build_template(self._template(tools)) for tools in (False, True))
            features = with_fields(plain.features, calls=with_tools.features.calls)
        except RequestError:  # Raw prompts still work, and others are told what is wrong.
            features = Features()
        return _capabilities(features) + ["vision"] * self.header.sees

    def options(self, given: Mapping[str, object]) -> tuple[Options, list[str]]:
        options, warnings = resolve_options(self.header.sampling, self.parameters, given)
        if self.header.is_outdated:
            warnings.append(
                f"an older wherry converted {self.label}, and left out settings that may change "
                "its answers or vectors; pull or create it again"
            )
        return options, warnings

    @cached_property
    def vendor(self) -> VendorTemplate | None:
        """The vendor's template for which a built-in format would stand in."""
        builtin = builtin_in_use(self.go_template, self.header.jinja, self.renderer, self.parser)
        if builtin and self.stored:
            return VendorTemplate(builtin, self.stored.blobs.workspace.folder)
        return None

    @cached_property
    def vendors_text(self) -> str:
        return self.vendor.read() if self.vendor else ""

    def require(self, capability: str) -> None:
        if capability not in self.capabilities:
            raise self._unsupported(capability)

    def apply_defaults(self, request: Request) -> Request:
        """Gives the request its template, and the model's system prompt and messages."""
        self.require("completion")
        has_results = any(m.tool_calls or m.role == "tool" for m in request.messages)
        template = None
        if request.go_template:
            template = choose_template(request.go_template, None)
        elif request.raw is None or "thinking" in self.capabilities:
            template = self._template(has_tools=bool(request.tools) or has_results)
        features = build_template(template).features if template else Features()
        if request.callable_tools == () and not features.calls:
            request = replace(request, tools=())
        wanted = {"tools": request.tools, "thinking": request.think, "insert": request.suffix}
        for capability, is_wanted in wanted.items():
            if is_wanted and capability not in _capabilities(features):
                raise self._unsupported(capability)
        given = self._with_defaults(request) if request.raw is None else request.messages
        messages, pictures = self._with_pictures_apart(given)
        think = True if request.think is None and features.thinking else request.think
        return replace(
            request,
            template=template if request.raw is None or think else None,
            own_stops=tuple(resolve_options(self.parameters)[0].stop),
            messages=_with_thinking_apart(
                messages if request.raw is None else (), features.thinking
            ),
            pictures=pictures,
            think=think,
        )

    def _template(self, has_tools: bool) -> TemplateSpec:
        go_source, jinja = self.go_template, self.header.jinja
        if has_tools and not self.parser and is_better_with_tools(jinja, go_source):
            go_source = None
        names = self.renderer, self.parser
        return choose_template(
            go_source, jinja, *names, self.vendors_text, self.declared_capabilities
        )

    def _with_defaults(self, request: Request) -> tuple[Message, ...]:
        given = request.messages
        if given[0].role == "system":
            system, given = given[:1], given[1:]
        else:
            system = (Message("system", self.system, is_stored=True),) if self.system else ()
        # A context already holds the stored messages.
        return (*system, *(() if request.context else self.messages), *given)

    def _with_pictures_apart(
        self, messages: tuple[Message, ...]
    ) -> tuple[tuple[Message, ...], tuple[Picture, ...]]:
        pictures = [picture for message in messages for picture in message.pictures]
        if not self.header.sees:
            if not all(picture.is_result for picture in pictures):
                raise self._unsupported("vision")
            return tuple(map(_with_remarks, messages)), ()
        check_count(len(pictures))
        apart = tuple(replace(m, pictures=()) if m.pictures else m for m in messages)
        return apart, tuple({picture.digest: picture for picture in pictures}.values())

    def _unsupported(self, capability: str) -> RequestError:
        is_reranker = self.header.encodes == "rerank"
        own = (
            "a reranker, so use /api/rerank"
            if is_reranker
            else "an embedding model, so use /api/embed"
        )
        # Clients look for "does not support" and the word after it, and try again without.
        thing, remedy = {
            "completion": ("generate or chat", f"it is {own}"),
            "vision": ("vision", self.header.tower_fault or _BLIND),
            "rerank": ("reranking", "choose a cross-encoder, such as ms-marco-MiniLM-L6-v2"),
            "embedding": ("embeddings", "choose an embedding model, such as all-minilm"),
        }.get(capability, (capability, "ask without it, or choose a model whose template has it"))
        return RequestError(f"{self.label} does not support {thing}; {remedy}")


def _capabilities(features: Features) -> list[str]:
    found = {"tools": features.calls, "insert": features.inserts, "thinking": features.thinking}
    return ["completion", *(name for name, is_there in found.items() if is_there)]


def _with_remarks(message: Message) -> Message:
    """The message, with a remark in place of each picture."""
    if not message.pictures:
        return message
    split = split_at((picture.mark for picture in message.pictures), message.content)
    texts = (in_place_of("image") if n % 2 else text for n, text in enumerate(split))
    unread = message.unread + ("image",) * len(message.pictures)
    return replace(message, content="\n\n".join(filter(None, texts)), unread=unread, pictures=())


def _with_thinking_apart(messages: tuple[Message, ...], tags: Tags | None) -> tuple[Message, ...]:
    """Some clients send thinking back inside the content, where a template cannot leave it out."""

    def split(message: Message) -> Message:
        text = message.content.lstrip()
        if not tags or message.role != "assistant" or not text.startswith(tags.opening):
            return message
        thinking, closed, answer = text.removeprefix(tags.opening).partition(tags.closing)
        if not closed or message.thinking:
            return message
        return replace(message, thinking=thinking.strip(), content=answer.lstrip())

    return (*map(split, messages[:-1]), *messages[-1:])

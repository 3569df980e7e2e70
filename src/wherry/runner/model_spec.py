"""What is known of a model without loading it: its defaults, its abilities and its needs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from functools import cached_property, lru_cache
from pathlib import Path

from msgspec.structs import replace

from wherry import settings
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import FreeMemory, LoadOptions
from wherry.errors import RequestError
from wherry.models import build_graph
from wherry.protocol.messages import Json, Message, Request
from wherry.protocol.options import Options, resolve_options
from wherry.runner.drafts import open_draft
from wherry.runner.header import Header, read_header
from wherry.runner.protocol import Load
from wherry.store.stored import STAND_IN, StoredModel, has_adapter, no_weights
from wherry.store.vendor_templates import VendorTemplate
from wherry.text.formats import builtin_in_use, is_better_with_tools, template_for
from wherry.text.jinja_template import JinjaSource
from wherry.text.reply.syntax import Tags
from wherry.text.template import Features
from wherry.weights.gguf_file import open_parts

_log = logging.getLogger(__name__)
# The models whose replies have said how to get their vendor's template.
_advised: set[str] = set()


@lru_cache(maxsize=64)
def _needs(
    weights: tuple[Path, ...], draft: tuple[Path, ...], _: object, label: str
) -> MemoryEstimate:
    file = open_parts(weights, label)
    estimate = MemoryEstimate.of(
        build_graph(file), settings.max_parallel(), open_draft(draft, file)[0]
    )
    JinjaSource.of(file.metadata)
    return estimate


@dataclass(frozen=True)
class ModelSpec:
    label: str
    # One file, or the parts of one.
    weights: tuple[Path, ...]
    stored_template: str | None = None
    system: str = ""
    messages: tuple[Message, ...] = ()
    parameters: Json = field(default_factory=dict)
    # Ollama's names for formats that are built into it, of the prompt and of the reply.
    renderer: str = ""
    parser: str = ""
    declared_capabilities: tuple[str, ...] = ()
    has_adapter: bool = False
    draft: tuple[Path, ...] = ()
    # The `.wherry` of its store.
    workspace: Path | None = None
    is_ollamas: bool = False

    @classmethod
    def of(cls, model: StoredModel) -> "ModelSpec":
        if not (weights := model.paths("model")):
            raise no_weights(model.name)
        return cls(
            str(model.name),
            weights,
            model.template,
            model.system,
            tuple(model.messages),
            model.parameters,
            model.renderer,
            model.parser,
            tuple(model.declared_capabilities),
            bool(model.manifest.of_kind("adapter")),
            model.paths("draft"),
            model.blobs.workspace.folder,
            model.is_ollamas,
        )

    @cached_property
    def header(self) -> Header:
        return read_header(self.weights, self._version, self.label)

    @cached_property
    def _version(self) -> tuple[int, ...]:
        stats = (path.stat() for path in self.weights)
        return tuple(n for stat in stats for n in (stat.st_mtime_ns, stat.st_size))

    @property
    def go_template(self) -> str | None:
        """The stored template, unless it is only a placeholder for a renderer or for Jinja."""
        is_stand_in = (self.stored_template or "").startswith(STAND_IN) and self.header.jinja
        return None if self.renderer or is_stand_in else self.stored_template

    @cached_property
    def estimate(self) -> MemoryEstimate:
        """Raises if the model cannot run."""
        if self.has_adapter:
            raise has_adapter(self.label)
        return _needs(self.weights, self.draft, self._version, self.label)

    @property
    def files(self) -> tuple[object, ...]:
        """Models that have the same can share a runner. A blob that was repaired is another."""
        return self._version, *(path.name for path in (*self.weights, *self.draft))

    def load_command(
        self, memory: FreeMemory, load_options: LoadOptions, threads: int | None
    ) -> Load:
        weights, draft = (list(map(bytes, paths)) for paths in (self.weights, self.draft))
        return Load(weights, draft, self.label, memory, load_options, threads)

    def require_runnable(self) -> None:
        _ = self.estimate

    @cached_property
    def capabilities(self) -> list[str]:
        if self.header.encodes:
            return [self.header.encodes]
        try:
            plain, with_tools = (self._with_format(Request(), tools) for tools in (False, True))
            features = with_fields(self._features(plain), calls=self._features(with_tools).calls)
        except RequestError:  # Raw prompts still work, and others are told what is wrong.
            return ["completion"]
        return _capabilities(features)

    def options(self, given: Mapping[str, object]) -> tuple[Options, list[str]]:
        options, warnings = resolve_options(self.header.sampling, self.parameters, given)
        if self.header.is_outdated:
            warnings.append(
                f"an older wherry converted {self.label}, and left out settings that may change "
                "its answers or vectors; pull or create it again"
            )
        return options, warnings

    @cached_property
    def _vendor(self) -> VendorTemplate | None:
        builtin = builtin_in_use(self.go_template, self.header.jinja, self.renderer, self.parser)
        return VendorTemplate(builtin, self.workspace) if builtin and self.workspace else None

    @cached_property
    def _vendors_text(self) -> str:
        return self._vendor.read() if self._vendor else ""

    def ready_for_tools(self, is_answered: bool = True) -> tuple["ModelSpec", list[str]]:
        """The profile with its vendor's template, if that is to be had, and warnings."""
        vendor = self._vendor
        if not vendor or self._vendors_text:
            return self, []
        notes = [vendor.fetch()] if self.is_ollamas and not vendor.was_tried else []
        fresh = with_fields(self)
        if not fresh._vendors_text and is_answered and self.label not in _advised:
            _advised.add(self.label)
            notes.append(advice := vendor.advice(self.label))
            _log.warning("%s", advice)
        return fresh, list(filter(None, notes))

    def require(self, capability: str) -> None:
        if capability not in self.capabilities:
            raise self._unsupported(capability)

    def complete(self, request: Request) -> Request:
        """The request with the model's own template, system prompt and messages."""
        self.require("completion")
        has_results = any(m.tool_calls or m.role == "tool" for m in request.messages)
        request = self._with_format(request, has_tools=bool(request.tools) or has_results)
        if request.raw is not None and "thinking" not in self.capabilities:
            features = Features()
        else:
            features = self._features(request)
        if request.callable_tools == () and not features.calls:
            request = replace(request, tools=())
        wanted = {"tools": request.tools, "thinking": request.think, "insert": request.suffix}
        for capability, is_wanted in wanted.items():
            if is_wanted and capability not in _capabilities(features):
                raise self._unsupported(capability)
        messages = self._with_defaults(request) if request.raw is None else ()
        return replace(
            request,
            own_stops=tuple(resolve_options(self.parameters)[0].stop),
            messages=_with_thinking_apart(messages, features.thinking),
            think=True if request.think is None and features.thinking else request.think,
        )

    def _with_format(self, request: Request, has_tools: bool) -> Request:
        if request.template:
            return replace(request, brings_template=True)
        template = self.go_template
        if has_tools and not self.parser and is_better_with_tools(self.header.jinja, template):
            template = None
        return replace(
            request,
            template=template,
            renderer=self.renderer,
            parser=self.parser,
            vendors_template=self._vendors_text,
            declared_capabilities=self.declared_capabilities,
        )

    def _features(self, request: Request) -> Features:
        return template_for(request, self.header.jinja).features

    def _with_defaults(self, request: Request) -> tuple[Message, ...]:
        given = request.messages
        if given[0].role == "system":
            system, given = given[:1], given[1:]
        else:
            system = (Message("system", self.system, is_stored=True),) if self.system else ()
        # A context already holds the stored messages.
        return (*system, *(() if request.context else self.messages), *given)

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
            "rerank": ("reranking", "choose a cross-encoder, such as ms-marco-MiniLM-L6-v2"),
            "embedding": ("embeddings", "choose an embedding model, such as all-minilm"),
        }.get(capability, (capability, "ask without it, or choose a model whose template has it"))
        return RequestError(f"{self.label} does not support {thing}; {remedy}")


def _capabilities(features: Features) -> list[str]:
    found = {"tools": features.calls, "insert": features.inserts, "thinking": features.thinking}
    return ["completion", *(name for name, is_there in found.items() if is_there)]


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

"""What is known of a model without loading it: its defaults, its abilities and its needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from wherry import settings
from wherry.backends.needs import Needs
from wherry.backends.placement import Room, Wishes
from wherry.errors import ModelFileError, RequestError
from wherry.messages import Json, Message, Request
from wherry.models import build_graph
from wherry.options import Options, resolve_options
from wherry.runner.drafts import open_draft
from wherry.runner.protocol import Load
from wherry.store.stored import STAND_IN, StoredModel
from wherry.text.formats import choose_template
from wherry.text.jinja_template import JinjaSource
from wherry.text.reply.syntax import Tags
from wherry.text.template import Features
from wherry.weights.gguf_file import open_gguf


class _Header(NamedTuple):
    # What it does if it does not generate: embedding or rerank.
    encodes: str | None
    jinja: JinjaSource | None
    # Or why the model cannot run. It can still be shown, copied and pushed.
    needs: Needs | str


@lru_cache(maxsize=64)
def _read_header(path: Path, version: int, label: str, draft: Path | None) -> _Header:
    """`version` changes when the file does."""
    file = open_gguf(path, label)
    embeds = "pooling_type" in file.metadata.under(file.architecture)
    try:
        graph = build_graph(file)
        needs = Needs.of(graph, settings.max_parallel(), open_draft(draft, file)[0])
        encodes = graph.pooling and ("rerank" if graph.pooling == "rank" else "embedding")
        return _Header(encodes, JinjaSource.of(file.metadata), needs)
    except ModelFileError as error:
        return _Header("embedding" if embeds else None, None, str(error))


@dataclass(frozen=True)
class Profile:
    label: str
    weights: Path
    stored_template: str | None = None
    system: str = ""
    messages: tuple[Message, ...] = ()
    parameters: Json = field(default_factory=dict)
    # Ollama's names for formats that are built into it, of the prompt and of the reply.
    renderer: str = ""
    parser: str = ""
    has_adapter: bool = False
    draft: Path | None = None

    @classmethod
    def of(cls, model: StoredModel) -> "Profile":
        return cls(
            str(model.name),
            model.weights_path,
            model.template,
            model.system,
            tuple(model.messages),
            model.parameters,
            _renderer(model),
            str(model.config.get("parser") or ""),
            bool(model.manifest.of_kind("adapter")),
            model.draft_path,
        )

    @cached_property
    def _header(self) -> _Header:
        return _read_header(self.weights, self._version, self.label, self.draft)

    @cached_property
    def _version(self) -> int:
        return self.weights.stat().st_mtime_ns

    @property
    def go_template(self) -> str | None:
        """The stored template, unless it is only a placeholder for a renderer or for Jinja."""
        is_stand_in = (self.stored_template or "").startswith(STAND_IN) and self._header.jinja
        return None if self.renderer or is_stand_in else self.stored_template

    @property
    def needs(self) -> Needs:
        self.require_runnable()
        assert isinstance(self._header.needs, Needs)
        return self._header.needs

    @property
    def files(self) -> tuple[str, int, str | None]:
        """Models that have the same can share a runner. A blob that was repaired is another."""
        return self.weights.name, self._version, self.draft.name if self.draft else None

    def order_to_load(self, room: Room, wishes: Wishes, threads: int | None) -> Load:
        draft = bytes(self.draft) if self.draft else None
        return Load(bytes(self.weights), draft, self.label, room, wishes, threads)

    def require_runnable(self) -> None:
        if self.has_adapter:
            raise RequestError(
                f"{self.label} has an adapter, and adapters are not supported yet; "
                "use a model that has it merged in"
            )
        if isinstance(self._header.needs, str):
            raise ModelFileError(self._header.needs)

    @property
    def capabilities(self) -> list[str]:
        if self._header.encodes:
            return [self._header.encodes]
        try:
            return _capabilities(self._features(self._with_format(Request())))
        except RequestError:  # Raw prompts still work, and others are told what is wrong.
            return ["completion"]

    def options(self, given: Mapping[str, object]) -> tuple[Options, list[str]]:
        return resolve_options(self.parameters, given)

    def require(self, capability: str) -> None:
        if capability not in self.capabilities:
            raise self._unsupported(capability)

    def complete(self, request: Request) -> Request:
        """The request with the model's own template, system prompt and messages."""
        self.require("completion")
        request = self._with_format(request)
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
            messages=_with_thinking_apart(messages, features.thinking),
            think=True if request.think is None and features.thinking else request.think,
        )

    def _with_format(self, request: Request) -> Request:
        if request.template:
            return replace(request, brings_template=True)
        return replace(
            request, template=self.go_template, renderer=self.renderer, parser=self.parser
        )

    def _features(self, request: Request) -> Features:
        jinja = self._header.jinja
        return choose_template(request.template, jinja, request.renderer, request.parser).features

    def _with_defaults(self, request: Request) -> tuple[Message, ...]:
        given = request.messages
        if given[0].role == "system":
            system, given = given[:1], given[1:]
        else:
            system = (Message("system", self.system, is_stored=True),) if self.system else ()
        # A context already holds the stored messages.
        return (*system, *(() if request.context else self.messages), *given)

    def _unsupported(self, capability: str) -> RequestError:
        is_reranker = self._header.encodes == "rerank"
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


def _renderer(model: StoredModel) -> str:
    """The name gemma4 stands for one of two formats, by the model's size."""
    name = str(model.config.get("renderer") or "")
    billions = re.fullmatch(r"(\d+)(\.\d+)?B", str(model.config.get("model_type")))
    return "gemma4-large" if name == "gemma4" and billions and int(billions[1]) >= 11 else name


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

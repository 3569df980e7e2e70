"""A model in the caller's own process."""

import os
import queue
import shutil
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from warnings import warn

from msgspec.structs import replace

from wherry import settings
from wherry.backends.cuda.driver import usable_gpus
from wherry.backends.placement import FreeMemory, LoadOptions
from wherry.errors import NotFoundError, RequestError, WherryError
from wherry.protocol.conversation import (
    read_format,
    read_messages,
    read_think,
    read_tools,
    with_tool_choice,
)
from wherry.protocol.messages import (
    CacheScope,
    Delta,
    Embedded,
    EmbedRequest,
    Event,
    Failed,
    Finished,
    Job,
    Message,
    Request,
    Timed,
    ToolCall,
    is_last,
    join_deltas,
)
from wherry.runner.model_runner import ModelRunner
from wherry.runner.model_spec import ModelSpec
from wherry.service.vectors import unit_vectors
from wherry.store.create import CreateRequest, create
from wherry.store.local import known_digest, local_name, model_files
from wherry.store.names import ModelName
from wherry.store.pull import pull
from wherry.store.store import Store
from wherry.system import machine
from wherry.system.files import as_path

# A job has limits, which a caller need not know of.
_TEXTS_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    thinking: str
    tool_calls: tuple[ToolCall, ...]
    done_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    truncated_tokens: int
    output_tokens: int
    warnings: tuple[str, ...]


class Stream:
    """A reply under way. Iterate for its text as it comes, or call `result` for all of it."""

    def __init__(self, events: Generator[Event, None, None], warnings: list[str]) -> None:
        self._events, self._warnings = events, warnings
        self._deltas: list[Delta] = []
        self._finished: Finished | None = None
        # A request that is refused raises here, where it was made.
        next(events)

    def __iter__(self) -> Iterator[str]:
        for event in self._events:
            if isinstance(event, Finished):
                self._finished = event
            elif isinstance(event, Delta):
                self._deltas.append(event)
                if event.text:
                    yield event.text

    def result(self) -> Reply:
        for _ in self:
            pass
        if (finished := self._finished) is None:
            raise WherryError("the reply was cancelled, or failed, before its end")
        whole = join_deltas(self._deltas)
        return Reply(
            text=whole.text,
            thinking=whole.thinking,
            tool_calls=whole.tool_calls,
            done_reason=finished.reason,
            prompt_tokens=finished.prompt_tokens,
            cached_tokens=finished.cached_tokens,
            truncated_tokens=finished.truncated_tokens,
            output_tokens=finished.output_tokens,
            warnings=(*self._warnings, *finished.warnings),
        )

    def cancel(self) -> None:
        """Dropping the stream does this too."""
        self._events.close()


class Model:
    """Made by `load`. Replies that are under way together, from any threads, are batched."""

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        options, _ = spec.options({})
        spec.require_runnable()
        gpus, hints = usable_gpus()
        memory = FreeMemory(settings.memory_limit() or machine.available_memory(), tuple(gpus))
        threads = threads or options.num_thread or None
        self._spec = spec
        self._model_runner: ModelRunner | None = ModelRunner(
            spec.load_command(memory, LoadOptions.of(options), threads)
        )
        for note in (*hints, *self._model_runner.loaded.notes):
            warn(f"{spec.label}: {note}", stacklevel=3)

    def generate(
        self,
        prompt: str,
        *,
        system: str | None = None,
        raw: bool = False,
        format: str | Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        options: Mapping[str, object] | None = None,
        truncate: bool | None = None,
        shift: bool = False,
        cache_salt: str = "",
    ) -> Stream:
        """The arguments mean what they do in /api/generate."""
        if raw and system:
            raise RequestError("a raw prompt takes no system message; write it into the prompt")
        messages = [Message("system", system)] if system else []
        request = Request(
            messages=(*messages, Message("user", prompt)),
            raw=prompt if raw else None,
            truncate=truncate,
            shift=shift,
            cache_scope=CacheScope(cache_salt),
        )
        return self._stream(request, format, think, options)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        format: str | Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        options: Mapping[str, object] | None = None,
        truncate: bool | None = None,
        shift: bool = False,
        cache_salt: str = "",
    ) -> Stream:
        """The arguments mean what they do in /api/chat."""
        if not messages:
            raise RequestError("there are no messages; give at least one")
        request = Request(
            messages=read_messages(messages),
            tools=read_tools(list(map(dict, tools))),
            truncate=truncate,
            shift=shift,
            cache_scope=CacheScope(cache_salt),
        )
        choice = tool_choice if isinstance(tool_choice, str) else dict(tool_choice)
        request = with_tool_choice(request, choice, parallel=True)
        return self._stream(request, format, think, options)

    def embed(self, texts: Sequence[str], *, truncate: bool | None = None) -> list[list[float]]:
        """Unit vectors. `truncate` means what it does in /api/embed."""
        self._spec.require("embedding")
        options, warnings = self._spec.options({})
        if self._spec.header.is_outdated:
            warn(warnings[-1], stacklevel=2)
        texts, vectors = [texts] if isinstance(texts, str) else list(texts), []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            job = EmbedRequest(texts[start : start + _TEXTS_AT_ONCE], options, truncate)
            for event in self._events(job):
                vectors += unit_vectors(event.vectors, None) if isinstance(event, Embedded) else []
        return vectors

    def close(self) -> None:
        """Frees the model's memory. Replies that are under way fail."""
        pipeline, self._model_runner = self._model_runner, None
        if pipeline:
            pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(
        self,
        request: Request,
        format: str | Mapping[str, Any] | None,
        think: bool | str | None,
        given: Mapping[str, object] | None,
    ) -> Stream:
        spec, notes = self._spec.ready_for_tools() if request.tools else (self._spec, [])
        options, warnings = spec.options(given or {})
        schema = read_format(dict(format) if isinstance(format, Mapping) else format)
        request = replace(request, schema=schema, think=read_think(think), options=options)
        return Stream(self._events(spec.complete(request)), warnings + notes)

    def _events(self, job: Job) -> Generator[Event, None, None]:
        if self._model_runner is None:
            raise WherryError("the model is closed; load it again")
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        handle = self._model_runner.submit(job, events.put)
        try:
            while not is_last(event := events.get()):
                if not isinstance(event, Timed):
                    yield event
        finally:
            handle.cancel()
        if isinstance(event, Failed):
            raise event.error()
        yield event


def load(model: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """`model` is a GGUF file, a folder of safetensors, or a name, which is pulled if absent."""
    store = Store.from_settings()
    path = as_path(model) if isinstance(model, str) else Path(model)
    if path is None:
        return Model(_pulled(store, ModelName.parse(str(model))), threads)
    files = model_files(path)
    if len(files) == 1:
        return Model(ModelSpec(str(path), tuple(files.values())), threads)
    return Model(_imported(store, path, files), threads)


def _pulled(store: Store, name: ModelName) -> ModelSpec:
    try:
        return ModelSpec.of(store.get(name))
    except NotFoundError:
        pull(store, name, lambda _: None)
        return ModelSpec.of(store.get(name))


def _imported(store: Store, path: Path, files: dict[str, Path]) -> ModelSpec:
    digests = {name: known_digest(file) for name, file in files.items()}
    name = ModelName.parse(local_name(path, digests))
    try:
        return ModelSpec.of(store.get(name))
    except NotFoundError:
        with store.transaction() as importing:
            for file in files.values():
                with importing.blobs.scratch() as copy:
                    importing.blobs.add_file(shutil.copyfile(file, copy))
            create(importing, name, CreateRequest(files=digests), lambda _: None)
        store.tidy(finished_with=digests.values())
        return ModelSpec.of(store.get(name))

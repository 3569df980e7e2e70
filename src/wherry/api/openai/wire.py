"""The parts that OpenAI's routes have in common."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec.structs import replace

from wherry.api.compat import with_effort, with_thinking
from wherry.api.context import RequestContext
from wherry.api.endpoint import Dialect
from wherry.api.statuses import Failure
from wherry.errors import TOO_LONG, RequestError
from wherry.protocol.conversation import grammar_format, read, read_format, within_depth
from wherry.protocol.messages import Json, Request
from wherry.service.handle import ModelHandle

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


def error_type(failure: Failure) -> str:
    if failure.status == 404:
        return "not_found_error"
    if failure.status == 401:
        return "authentication_error"
    return "invalid_request_error" if failure.status < 500 else "api_error"


def error_document(failure: Failure) -> Json:
    code = "context_length_exceeded" if TOO_LONG in failure.message else None
    details = {"message": failure.message, "type": error_type(failure), "param": None, "code": code}
    return {"error": details}


DIALECT = Dialect(
    "text/event-stream",
    line=lambda document: b"data: %s\n\n" % msgspec.json.encode(document),
    error=error_document,
    ending=b"data: [DONE]\n\n",
)


class Reasoning(msgspec.Struct):
    effort: str | None = None
    # OpenRouter's field.
    max_tokens: int | None = None


class SamplingBody(msgspec.Struct, kw_only=True):
    """The fields that every route for text has."""

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    # vLLM's fields.
    top_k: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    ignore_eos: bool = False
    thinking_token_budget: int | None = None
    chat_template_kwargs: Json = {}
    # Ollama's own, for what this dialect has no word for, such as num_ctx.
    options: Json = {}
    keep_alive: float | str | None = None

    async def open_model(self, context: RequestContext, **others: object) -> ModelHandle:
        """`others` are options that the route has fields of its own for."""
        given = others | {name: getattr(self, name) for name in _SAMPLING}
        budget = self.thinking_token_budget
        given["thinking_budget"] = self.reasoning.max_tokens if budget is None else budget
        given["repeat_penalty"] = self.repetition_penalty
        options = self.options | {name: value for name, value in given.items() if value is not None}
        return await context.model(self.model, options, self.keep_alive)

    def applied(self, request: Request, model: ModelHandle, effort: str | None = None) -> Request:
        """The request with those of these fields that are no options."""
        variables = read(self.chat_template_kwargs, _Variables, "chat_template_kwargs")
        others = self.chat_template_kwargs.keys() - set(_Variables.__struct_fields__)
        if taken := sorted(others & {"messages", "tools"}):
            raise RequestError(f"chat_template_kwargs cannot hold {taken[0]}; give it as a field")
        request = replace(
            request,
            template_variables={key: self.chat_template_kwargs[key] for key in others},
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
        )
        if self.min_tokens > model.options.num_predict >= 0:
            raise RequestError("min_tokens is above the most tokens of the reply; lower it")
        effort = effort or self.reasoning.effort or variables.reasoning_effort
        is_on = (
            variables.thinking if variables.enable_thinking is None else variables.enable_thinking
        )
        if is_on is False or not effort:
            return with_thinking(request, model, is_on)
        return with_effort(request, model, effort)


class _Variables(msgspec.Struct):
    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """A format, as vLLM's users ask for one."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def formats(self) -> Iterator[Json | None]:
        if self.json is not None:
            yield read_format(_schema_in(self.json) if isinstance(self.json, str) else self.json)
        if self.json_object:
            yield read_format("json")
        if self.regex is not None:
            yield grammar_format("regex", self.regex)
        if self.choice is not None:
            if not self.choice:
                raise RequestError("the list of choices is empty; give at least one")
            literals = (msgspec.json.encode(text).decode() for text in self.choice)
            yield grammar_format("lark", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
        if self.grammar is not None:
            yield grammar_format("lark", self.grammar)


def _schema_in(text: str) -> Json:
    try:
        return within_depth(msgspec.json.decode(text, type=Json))
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"the schema is not a JSON object: {error}") from None


def only_format(standard: Json | None, outputs: StructuredOutputs) -> Json | None:
    given = list(filter(None, [standard, *outputs.formats()]))
    if len(given) > 1:
        raise RequestError("the request asks for more than one format; keep one")
    return given[0] if given else None

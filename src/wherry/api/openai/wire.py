"""What OpenAI's routes have in common."""

from collections.abc import Iterator

import msgspec

from wherry.api.exchange import Dialect
from wherry.conversation import grammar_format, read_format, read_think, within_depth
from wherry.errors import TOO_LONG, RequestError
from wherry.messages import Failed, Json, Think


def error_type(failure: Failed) -> str:
    if failure.status == 404:
        return "not_found_error"
    if failure.status == 401:
        return "authentication_error"
    return "invalid_request_error" if failure.status < 500 else "api_error"


def error_document(failure: Failed) -> Json:
    code = "context_length_exceeded" if TOO_LONG in failure.message else None
    details = {"message": failure.message, "type": error_type(failure), "param": None, "code": code}
    return {"error": details}


DIALECT = Dialect(
    "text/event-stream",
    line=lambda document: b"data: %s\n\n" % msgspec.json.encode(document),
    error=error_document,
    ending=b"data: [DONE]\n\n",
)


def think_for(effort: str | None) -> Think:
    return False if effort == "none" else read_think(effort)


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """How vLLM's users ask for a format."""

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

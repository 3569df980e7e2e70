"""What OpenAI's routes have in common."""

import msgspec

from wherry.api.exchange import Dialect
from wherry.conversation import read_think
from wherry.errors import TOO_LONG, RequestError
from wherry.messages import Failed, Json, Think


def error_type(failure: Failed) -> str:
    if failure.status == 404:
        return "not_found_error"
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


def schema_for(kind: str, schema: Json | None) -> Json | None:
    if kind not in ("text", "json_object", "json_schema"):
        raise RequestError(f"the format cannot be {kind!r}; use text, json_object or json_schema")
    if kind == "json_schema" and schema is None:
        raise RequestError("the format json_schema lacks its schema; add one")
    return None if kind == "text" else schema or {"type": "object"}

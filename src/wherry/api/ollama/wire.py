"""The parts that Ollama's routes have in common."""

from datetime import datetime

import msgspec

from wherry.api.endpoint import Dialect
from wherry.protocol.messages import Json

DIALECT = Dialect(
    "application/x-ndjson",
    line=lambda document: msgspec.json.encode(document) + b"\n",
    error=lambda failure: {"error": failure.message},
)


def now() -> str:
    return datetime.now().astimezone().isoformat()


def present(**fields: object) -> Json:
    """The fields that are not empty, since Go leaves out the others."""
    return {key: value for key, value in fields.items() if value}


def details(config: Json, parent: str = "") -> Json:
    return {
        "parent_model": parent,
        "format": config.get("model_format", ""),
        "family": config.get("model_family", ""),
        "families": config.get("model_families"),
        "parameter_size": config.get("model_type", ""),
        "quantization_level": config.get("file_type", ""),
    }

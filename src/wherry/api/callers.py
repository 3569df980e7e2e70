"""Tells callers apart, so that none can learn of another's prompts from the prefix cache."""

import base64
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from starlette.datastructures import Headers

from wherry.protocol.messages import CacheScope, Json

_NAMING_FIELDS = ("cache_salt", "user", "safety_identifier")
# Every route takes these. prompt_cache_key names a conversation, and so separates nobody.
FIELDS = (*_NAMING_FIELDS, "metadata", "prompt_cache_key")
_OLDER_CLAUDE_CODE = re.compile(r"(user_\w+)_account_[\w-]*_session_[\w-]+")


def offered_keys(headers: Headers) -> Iterator[bytes]:
    yield headers.get("x-api-key", "").encode("latin-1")
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield credentials.strip().encode("latin-1")
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(credentials).partition(b":")[2]


def cache_scope(headers: Headers, body: Json) -> CacheScope:
    """The scope that a request's names and keys make.

    A key separates callers too, but many people may hold the same one.
    """
    metadata = body.get("metadata")
    names = [
        *map(body.get, _NAMING_FIELDS),
        _person(metadata.get("user_id")) if isinstance(metadata, dict) else None,
        headers.get("x-openwebui-user-id"),
    ]
    names = [None if name == "" else name for name in names]
    keys = sorted(set(filter(None, offered_keys(headers))))
    salt = hashlib.sha256(msgspec.json.encode([names, keys])).hexdigest()
    return CacheScope(salt, is_shared=all(name is None for name in names))


def _person(user_id: object) -> object:
    """Claude Code's id without its session, since a person's next session should hit."""
    if not isinstance(user_id, str):
        return user_id
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(user_id, type=Json).get("device_id") or user_id
    return match[1] if (match := _OLDER_CLAUDE_CODE.fullmatch(user_id[:256])) else user_id

"""Model names: [host/][namespace/]model[:tag]."""

import re
from typing import NamedTuple

from wherry.errors import RequestError
from wherry.system.platforms import PLATFORM

_DEFAULT_HOST, _DEFAULT_NAMESPACE = "registry.ollama.ai", "library"
# Two names of one host.
PUBLIC_HOSTS = (_DEFAULT_HOST, "ollama.com")
# Windows takes these for devices, and drops a last dot.
_NO_FILE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.")
# No part can start with a dot or, as Windows reads c:, with a drive. So none can leave the store.
_NAME = re.compile(
    r"(?i:https?://)?(?:(?:(?!\w:)(\w[\w.:-]{0,349})/)?(\w[\w-]{0,79})/)?"
    r"(\w[\w.-]{0,79})(?::(\w[\w.-]{0,79}))?",
    re.ASCII,
)


class ModelName(NamedTuple):
    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        if not text:
            raise RequestError("model is required")
        if not (match := _NAME.fullmatch(text)):
            raise RequestError(
                f"{text[:200]!r} is an invalid model name; write [host/][namespace/]model[:tag] "
                "with letters, digits, _, - and ."
            )
        host, namespace, model, tag = parts = match.groups()
        if not PLATFORM.takes_any_name and any(_NO_FILE_NAME.fullmatch(p or "") for p in parts):
            raise RequestError(
                f"{text!r} is an invalid model name on Windows, as a part of it names a device or "
                "ends with a dot; choose another"
            )
        return cls(host or _DEFAULT_HOST, namespace or _DEFAULT_NAMESPACE, model, tag or "latest")

    @property
    def is_on_hub(self) -> bool:
        return self.host.lower() in ("hf.co", "huggingface.co")

    @property
    def is_public(self) -> bool:
        return self.host.lower() in PUBLIC_HOSTS

    @property
    def key(self) -> str:
        """A key that is the same for every spelling of the name."""
        return "/".join((_DEFAULT_HOST if self.is_public else self.host, *self[1:])).lower()

    def __str__(self) -> str:
        short = f"{self.model}:{self.tag}"
        if not self.is_public:
            return f"{self.host}/{self.namespace}/{short}"
        return (
            short if self.namespace.lower() == _DEFAULT_NAMESPACE else f"{self.namespace}/{short}"
        )

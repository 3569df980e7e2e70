"""Runs language models on your own machine. What is exported here is the whole public interface."""

from typing import TYPE_CHECKING

from wherry.errors import WherryError

if TYPE_CHECKING:
    from wherry.library import AsyncModel, AsyncStream, Model, Reply, Stream, load, load_async

__all__ = [
    "AsyncModel",
    "AsyncStream",
    "Model",
    "Reply",
    "Stream",
    "WherryError",
    "load",
    "load_async",
]


def __getattr__(name: str) -> object:
    # The command line imports this package too, and must start without the engine.
    if name in __all__:
        from wherry import library

        return getattr(library, name)
    raise AttributeError(f"module 'wherry' has no attribute {name!r}")

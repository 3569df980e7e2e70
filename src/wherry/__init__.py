"""Runs language models on your own machine. What is exported here is the whole public interface."""

from typing import TYPE_CHECKING

from wherry.errors import WherryError

if TYPE_CHECKING:
    from wherry.library import Model, Reply, Stream, load

__all__ = ["Model", "Reply", "Stream", "WherryError", "load"]


def __getattr__(name: str) -> object:
    # The command line imports this package too, and must start without the engine.
    if name in __all__:
        from wherry import library

        return getattr(library, name)
    raise AttributeError(f"module 'wherry' has no attribute {name!r}")

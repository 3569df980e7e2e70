"""A model in the caller's own process, with a blocking and an asynchronous interface."""

from wherry.library.asynchronous import AsyncModel, load_async
from wherry.library.blocking import Model, Stream, load
from wherry.library.streams import AsyncStream, Reply

__all__ = ["AsyncModel", "AsyncStream", "Model", "Reply", "Stream", "load", "load_async"]

"""Failures that a user can act on. Each message names the cause and the remedy."""

# Agents look for these words in an error, and compact their history when they see them.
TOO_LONG = "maximum context length"


class WherryError(Exception):
    """Something that wherry could not do, explained in the message."""

    status = 500


class RequestError(WherryError):
    """The request itself is wrong."""

    status = 400


class ModelFileError(WherryError):
    """A model's file is damaged, or of a kind that wherry does not run."""

    status = 400


class NotFoundError(WherryError):
    status = 404


class UnreadError(WherryError):
    """The client has stopped reading its reply."""

    status = 408


class TooLargeError(WherryError):
    status = 413


class RegistryError(WherryError):
    """A registry refused, or sent something wrong."""

    status = 502


class BusyError(WherryError):
    status = 503


class NoRoomError(WherryError):
    """Memory or disk is too small for the job."""

    status = 507


def too_long(thing: str, length: int, context: int) -> RequestError:
    return RequestError(
        f"the {thing} is too long: its {length} tokens exceed the {TOO_LONG} of "
        f"{context} tokens; shorten it, or raise num_ctx"
    )


def error_with_status(status: int, message: str) -> WherryError:
    """An error that has crossed from another process."""
    kinds = (RequestError, NotFoundError, TooLargeError, BusyError, NoRoomError)
    return next((kind for kind in kinds if kind.status == status), WherryError)(message)

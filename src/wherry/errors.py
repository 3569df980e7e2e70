"""Failures that a user can act on. Each message names the cause and the remedy."""

import errno

# Agents look for these words in an error, and compact their history when they see them.
TOO_LONG = "maximum context length"
MAY_CUT = ", or set truncate to have it cut"
# Of a prompt, or of all texts to embed.
MAX_CHARACTERS = 10_000_000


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


class BadOutputError(WherryError):
    """The model wrote something that must not be taken for a result."""

    status = 422


class RegistryError(WherryError):
    """A registry refused, or sent something wrong."""

    status = 502


class BusyError(WherryError):
    status = 503


class NoRoomError(WherryError):
    """Memory or disk is too small for the job."""

    status = 507


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise TooLargeError(f"the text has over {MAX_CHARACTERS:,} characters; send less")


def out_of_files(error: BaseException | None) -> BusyError | None:
    """The error to give if a lack of file descriptors lies behind this one, however it is told."""
    while error and getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    return BusyError(
        "wherry has reached its limit of open files; close idle connections, or raise the limit "
        "with `ulimit -n` (LimitNOFILE for a service)"
    )


def error_with_status(status: int, message: str) -> WherryError:
    """An error that has crossed from another process."""
    kinds = (RequestError, NotFoundError, TooLargeError, BadOutputError, BusyError, NoRoomError)
    return next((kind for kind in kinds if kind.status == status), WherryError)(message)

"""Failures that a user can act on. Each message names the cause and the remedy."""

import errno

# Agents look for these words in an error, and compact their history when they see them.
TOO_LONG = "maximum context length"
MAY_CUT = ", or set truncate to have it cut"
# Of a prompt, or of all texts to embed.
MAX_CHARACTERS = 10_000_000
MAX_BODY_BYTES = 128_000_000


class WherryError(Exception):
    """Something that wherry could not do, explained in the message."""

    code = "internal"


class RequestError(WherryError):
    """The request itself is wrong."""

    code = "invalid_request"


class ModelFileError(WherryError):
    """A model's file is damaged, or of a kind that wherry does not run."""

    code = "invalid_model"


class NotFoundError(WherryError):
    code = "not_found"


class UnreadError(WherryError):
    """The client has stopped reading its reply."""

    code = "unread"


class TooLargeError(WherryError):
    code = "too_large"


class BadOutputError(WherryError):
    """The model wrote something that must not be taken for a result."""

    code = "bad_output"


class RegistryError(WherryError):
    """A registry refused, or sent something wrong."""

    code = "registry"


class BusyError(WherryError):
    code = "busy"


class NoRoomError(WherryError):
    """Memory or disk is too small for the job."""

    code = "no_room"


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


def error_with_code(code: str, message: str) -> WherryError:
    """Makes again an error that has crossed from another process."""
    kinds = {kind.code: kind for kind in WherryError.__subclasses__() if "code" in vars(kind)}
    return kinds.get(code, WherryError)(message)

"""The HTTP status for each code of error. The command line imports this, so it stays light."""

from typing import NamedTuple

from wherry.errors import WherryError, error_with_code

STATUSES = {
    "invalid_request": 400,
    "invalid_model": 400,
    "not_found": 404,
    "unread": 408,
    "too_large": 413,
    "bad_output": 422,
    "internal": 500,
    "registry": 502,
    "busy": 503,
    "no_room": 507,
}


class Failure(NamedTuple):
    """An error as HTTP gives it."""

    message: str
    status: int

    def error(self) -> WherryError:
        codes = (code for code, status in STATUSES.items() if status == self.status)
        return error_with_code(next(codes, WherryError.code), self.message)

"""The reports by which a long job says where it is."""

from collections.abc import Callable

import msgspec


class Status(msgspec.Struct, frozen=True, omit_defaults=True):
    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None


# It may raise, to cancel the job.
Report = Callable[[Status], None]
WARNING = "warning: "

"""Shows a long job's statuses: as bars on a terminal, and as plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from wherry.cli.client import Json
from wherry.cli.terminal import note
from wherry.system.logs import one_line
from wherry.units import format_size

Show = Callable[[Json], None]


@contextmanager
def progress() -> Iterator[Show]:
    if sys.stderr.isatty():
        with _Bars() as bars:
            yield bars.show
    else:
        yield _Lines().show


@contextmanager
def counting(things: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives a function to call for each one. A log gets a line for each tenth."""
    columns = BarColumn(), MofNCompleteColumn(), TextColumn(things), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=total, completed=done)

        def count() -> None:
            nonlocal done
            bar.update(task, completed=(done := done + 1))
            if bar.disable and done * 10 // total > (done - 1) * 10 // total:
                note(f"{done} of {total} {things}")

        yield count


def follow(statuses: Iterable[Json]) -> None:
    with progress() as show:
        for status in statuses:
            show(status)


class _Lines:
    """A log gets a line for each quarter of a transfer."""

    def __init__(self) -> None:
        self._last = ""

    def show(self, status: Json) -> None:
        line = status["status"]
        if total := status.get("total"):
            line += f": {status.get('completed', 0) * 4 // total * 25}% of {format_size(total)}"
        if line != self._last:
            note(line)
        self._last = line


class _Bars(Progress):
    def __init__(self) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            *(BarColumn(), TaskProgressColumn(), DownloadColumn()),
            *(TransferSpeedColumn(), TimeRemainingColumn()),
            console=Console(stderr=True),
        )
        self._current: tuple[str, TaskID | None] = "", None

    def show(self, status: Json) -> None:
        text, total, done = (
            one_line(status["status"]),
            status.get("total"),
            status.get("completed", 0),
        )
        if text != self._current[0]:
            self._keep_finished_bar()
            self._current = (
                text,
                self.add_task(text, total=total, completed=done) if total else None,
            )
            if not total:
                self.console.print(text, markup=False, highlight=False)
        if self._current[1] is not None:
            self.update(self._current[1], completed=done)

    def _keep_finished_bar(self) -> None:
        """A finished bar is printed above the live area, so that all lines stay in their order."""
        if self._current[1] is not None:
            finished = self.make_tasks_table(self.tasks)
            self.remove_task(self._current[1])
            self.refresh()
            self.console.print(finished)

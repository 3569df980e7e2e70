"""Bounds the work of rendering a template, which comes from a stranger's file or request."""

import time

from wherry.errors import RequestError
from wherry.system import cancellation

MAX_SOURCE_CHARACTERS = 200_000
MAX_STEPS = 2_000_000
MAX_CHARACTERS = 1 << 27
# One step can search or copy a long text, so their number alone does not bound the time.
MAX_SECONDS = 20


class OverBudgetError(RequestError):
    def __init__(self, excess: str) -> None:
        super().__init__(
            f"the template {excess}; send a shorter prompt, or give the model a simpler TEMPLATE"
        )


def check_source(source: str) -> None:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise RequestError(
            f"the template has over {MAX_SOURCE_CHARACTERS:,} characters; "
            "give the model a shorter TEMPLATE, and put long text in SYSTEM"
        )


class Budget:
    def __init__(self) -> None:
        self._steps = 0
        self._characters = 0
        self._started = time.thread_time()
        self._deadline = time.perf_counter() + MAX_SECONDS

    def step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise OverBudgetError(f"took more than {MAX_STEPS:,} steps")
        self.check_time()

    def check_time(self) -> None:
        cancellation.check()
        # The wall clock is the cheaper to read, but it also runs while the machine is busy.
        if (
            time.perf_counter() > self._deadline
            and time.thread_time() - self._started > MAX_SECONDS
        ):
            raise OverBudgetError(f"took more than {MAX_SECONDS} seconds")

    def spend(self, characters: int) -> None:
        """A caller spends this before it makes a text of about that length."""
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise OverBudgetError(f"made more than {MAX_CHARACTERS:,} characters")

"""Bounds the work of rendering a template, which comes from a stranger's file or request."""

from wherry.errors import RequestError

MAX_STEPS = 2_000_000
MAX_CHARACTERS = 1 << 27


class Budget:
    def __init__(self) -> None:
        self._steps = 0
        self._characters = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise RequestError(
                f"the template took more than {MAX_STEPS:,} steps; "
                "send fewer messages, or give the model a simpler TEMPLATE"
            )

    def spend(self, characters: int) -> None:
        """Call before making a text of about that length."""
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise RequestError(
                f"the template made more than {MAX_CHARACTERS:,} characters; "
                "send a shorter prompt, or give the model a simpler TEMPLATE"
            )

"""Splits a model's thinking from its answer as they stream."""

from typing import Literal, NamedTuple

from wherry.text.scanning import safe_length


class ThinkingTags(NamedTuple):
    opening: str
    closing: str

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)


class ThinkingSplitter:
    """Output is thinking only if it starts with the opening tag, or the prompt ended with it."""

    def __init__(self, tags: ThinkingTags, *, is_open: bool) -> None:
        self._tags = tags
        self._state: Literal["start", "thinking", "answer"] = "thinking" if is_open else "start"
        self._follows_tag = is_open
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        """Returns (thinking, answer)."""
        text, self._held = self._held + text, ""
        opening, closing = self._tags
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        if self._state == "answer":
            return "", text
        if self._state == "start":
            if text.lstrip().startswith(opening):
                self._state, self._follows_tag = "thinking", True
                return self.feed(text.lstrip().removeprefix(opening))
            if opening.startswith(text.lstrip()):
                self._held = text
                return "", ""
            self._state = "answer"
            return "", text
        thinking, found, rest = text.partition(closing)
        if found:
            self._state, self._follows_tag = "answer", True
            return thinking, self.feed(rest)[1]
        safe = safe_length(text, [closing])
        self._held = text[safe:]
        return text[:safe], ""

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._state == "thinking" else ("", held)

"""Asks a model, and prints its answer as it streams."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from wherry.cli.client import Client, Json
from wherry.cli.terminal import Wrapper, harmless, note, write
from wherry.errors import MAY_CUT, RequestError

_GREY, _PLAIN = "\x1b[38;5;245m", "\x1b[0m"


@dataclass
class ChatClient:
    client: Client
    model: str
    # The fields of a request that flags and /set choose: format, think, truncate and so on.
    fields: Json = field(default_factory=dict)
    options: Json = field(default_factory=dict)
    verbose: bool = False
    hides_thinking: bool = False
    wraps: bool = True

    def request(self, **content: object) -> Json:
        return {"model": self.model, "options": self.options, **self.fields, **content}

    def load(self) -> None:
        warn_of(self.client.call("POST", "/api/generate", self.request()))

    def ask(self, path: str, answer: Json, **content: object) -> None:
        """The reply is added to `answer` as it comes, so that an interrupted one is not lost."""
        printer = _Printer(self.wraps)
        line: Json = {}
        try:
            for line in self.client.stream(path, self.request(**content)):
                message = line.get("message") or {**line, "content": line.get("response")}
                for kind in ("thinking", "content"):
                    if text := message.get(kind):
                        answer[kind] = answer.get(kind, "") + text
                        if kind == "content" or not self.hides_thinking:
                            printer.write(text, kind == "thinking")
        finally:
            printer.close()
        warn_of(line)
        if self.verbose:
            note(*_statistics(line))


@contextmanager
def offering_a_cut(how: str) -> Iterator[None]:
    """The server's refusal of a long prompt names the API's field, and this adds our own way."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{error}{how * str(error).endswith(MAY_CUT)}") from None


def warn_of(reply: Json) -> None:
    for warning in reply.get("warnings", []):
        note(f"warning: {warning}")


class _Printer:
    def __init__(self, wraps: bool) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._wrapper = Wrapper() if wraps and self._is_terminal else None
        self._is_thinking = False
        self._last = "\n"

    def write(self, text: str, is_thinking: bool) -> None:
        if is_thinking and not self._is_thinking:
            self._print("Thinking...\n", _GREY)
        elif self._is_thinking and not is_thinking:
            self._end_line()
            self._print("...done thinking.\n\n", _GREY)
        self._is_thinking = is_thinking
        self._print(text, _GREY if is_thinking else "")

    def close(self) -> None:
        self._end_line()

    def _end_line(self) -> None:
        if self._last != "\n":
            self._print("\n", "")

    def _print(self, text: str, colour: str) -> None:
        self._last = text[-1]
        if self._is_terminal:
            text = harmless(text)
            text = self._wrapper.wrap(text) if self._wrapper else text
            text = colour + text + _PLAIN if colour else text
        write(text)


def _statistics(reply: Json) -> list[str]:
    def seconds(name: str) -> float:
        return float(reply.get(f"{name}_duration", 0)) / 1e9

    def rate(tokens: int, name: str) -> str:
        return f"{tokens / seconds(name) if seconds(name) else 0:.2f} tokens/s"

    prompt, output = reply.get("prompt_eval_count", 0), reply.get("eval_count", 0)
    cached = reply.get("prompt_eval_cached_count", 0)
    rows = {
        "total duration": f"{seconds('total'):.3f}s",
        "load duration": f"{seconds('load'):.3f}s",
        "prompt eval count": f"{prompt} token(s)",
        "prompt cached count": f"{cached} token(s)",
        "prompt eval duration": f"{seconds('prompt_eval'):.3f}s",
        "prompt eval rate": rate(prompt - cached, "prompt_eval"),
        "eval count": f"{output} token(s)",
        "eval duration": f"{seconds('eval'):.3f}s",
        # The first token comes with the prompt, and takes none of this time.
        "eval rate": rate(max(0, output - 1), "eval"),
    }
    if drafts := reply.get("draft_count"):
        rows["drafts accepted"] = f"{reply.get('draft_accepted_count', 0)} of {drafts}"
    return [f"{name + ':':<22}{value}" for name, value in rows.items()]

"""The log of the server and its runners."""

import logging
import re

# All that a terminal acts on or a reader of logs takes for a line's end, and bytes of file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def one_line(text: str) -> str:
    """The text with escapes for whatever could forge a line or command a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Formatter(logging.Formatter):
    """Only a record's own start stands at the margin, whatever its message or traceback quotes."""

    def format(self, record: logging.LogRecord) -> str:
        message = f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"
        traceback = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n  ".join(map(one_line, [message, *traceback]))


def log_to_stderr(level: int, debug: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("wherry").setLevel(logging.DEBUG if debug else level)

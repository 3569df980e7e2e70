"""Where the server and its runners say what they do."""

import logging

from wherry import settings


def log_to_stderr(level: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("wherry").setLevel(logging.DEBUG if settings.debug() else level)

"""The entry point, which turns failures into one line and an exit status."""

import io
import sys

import click

from wherry.cli.commands import app
from wherry.cli.terminal import note
from wherry.errors import WherryError
from wherry.system.platforms import PLATFORM

# As in Go, these stand alone or take their value after an equals sign.
_OPTIONAL_VALUES = ("--think", "--truncate", "--shift")
_INTERRUPTED = 130


def main() -> None:
    # A model writes any character, whatever the locale can hold.
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
    PLATFORM.prepare_console()
    given = sys.argv[1:]
    end = given.index("--") if "--" in given else len(given)
    flagged = [f"{word}=true" if word in _OPTIONAL_VALUES else word for word in given[:end]]
    try:
        app(
            flagged + given[end:],
            prog_name="wherry",
            standalone_mode=False,
            windows_expand_args=False,
        )
    except click.ClickException as error:
        error.show()
        sys.exit(1)
    except WherryError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        note(f"Error: {error.filename or 'a file'} cannot be used: {error.strerror or error}")
        sys.exit(1)
    except click.Abort:
        sys.exit(_INTERRUPTED)

"""Installs wherry into .venv, and runs or tests it, on any system.

python tasks.py run      fetches a small model, and asks it a question
python tasks.py test     also installs the test tools; further arguments go to pytest
"""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parent
_VENV = _ROOT / ".venv"
_PYTHON = _VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# Each holds those before it.
_EXTRAS = ("plain", "dev", "compat")
_QUESTION = ("hf.co/HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?")
_USUAL_TESTS = (
    *("-q", "-n", "2", "--dist", "loadfile", "-m", "not (slow or ray or cuda or wgpu)"),
    *("--ignore", "tests/cuda", "--ignore", "tests/portable"),
)


def _call(*command: object) -> None:
    words = list(map(str, command))
    if status := subprocess.call(words, cwd=_ROOT, stdin=subprocess.DEVNULL):
        raise SystemExit(status)


def _install(extra: str) -> None:
    stamp = _VENV / extra
    if stamp.exists() and stamp.stat().st_mtime >= (_ROOT / "pyproject.toml").stat().st_mtime:
        return
    if not _PYTHON.exists():
        if sys.version_info < (3, 11):  # noqa: UP036
            raise SystemExit("wherry needs Python 3.11 or later; run this with one")
        _call(sys.executable, "-m", "venv", _VENV)
    print("Installing into .venv", file=sys.stderr, flush=True)
    source = "." if extra == "plain" else f".[{extra}]"
    _call(_PYTHON, "-m", "pip", "install", "--quiet", "--editable", source)
    for held in _EXTRAS[: _EXTRAS.index(extra) + 1]:
        (_VENV / held).touch()


def main() -> None:
    task, *arguments = sys.argv[1:] or [""]
    if task == "run":
        _install("plain")
        _call(_PYTHON, "-m", "wherry", "run", *(arguments or _QUESTION))
    elif task == "test":
        _install("dev")
        # Tests read and write text with no encoding named, in their workers too.
        os.environ["PYTHONUTF8"] = "1"
        _call(_PYTHON, "-m", "pytest", *_USUAL_TESTS, *arguments)
    elif task in _EXTRAS:
        _install(task)
    else:
        raise SystemExit(__doc__)


if __name__ == "__main__":
    main()

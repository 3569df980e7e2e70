"""`wherry report`: what a bug report needs to say of this machine. It needs no server."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from wherry.backends.drivers import discover, drivers_for
from wherry.backends.probing import probed
from wherry.cli.terminal import say
from wherry.config import EngineConfig
from wherry.errors import WherryError
from wherry.version import VERSION

_PACKAGES = "numpy", "llvmlite", "wgpu", "torch", "triton"


def report() -> None:
    config = EngineConfig.from_env()
    say(f"wherry {VERSION}, on Python {platform.python_version()} and {platform.platform()}")
    say(f"packages: {', '.join(_versions())}")
    say(f"WHERRY_BACKEND: {config.backend or 'not set'}")
    parts = {name: driver.report for name, driver in drivers_for(config).items()}
    for name, part in (parts | {"in use": lambda: _rates(config)}).items():
        say(f"\n{name}")
        try:
            lines = part() or ["no device"]
        except WherryError as error:
            lines = [str(error)]
        say("\n".join(f"  {line}" for line in lines))


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _rates(config: EngineConfig) -> list[str]:
    _, notes = discover(config)
    program = ["-P", "-m", "wherry.backends.roofline"]
    found = probed(program, dict[str, Any], "measuring", "attach this report to a bug", 300)
    return notes + [
        f"{id} reads {rates['bytes_per_s'] / 1e9:.3g} GB/s, and does "
        f"{rates['operations_per_s'] / 2e9:.0f} G multiply-adds/s"
        for id, rates in found["devices"].items()
    ]

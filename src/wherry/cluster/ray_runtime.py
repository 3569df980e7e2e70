"""Joins a Ray cluster, or starts a Ray that only this server can reach."""

import logging
import os
import secrets
import site
import socket
from pathlib import Path
from urllib.parse import urlsplit

from wherry.errors import WherryError
from wherry.system.files import write_atomically

OWN = "local"
# Only pieces of weights are large enough to pass through it.
_OBJECT_STORE_BYTES = 200_000_000
_REMEDY = "give the HOST:PORT that `ray start --head` printed, or auto on one of its nodes"


def connect(address: str, cache_folder: Path) -> None:
    """Ray reads its environment as it is imported, so nothing may import it before this."""
    if address == OWN:
        _start_own(cache_folder / "ray")
        return
    if address != "auto":
        _require_listener(address)
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except Exception as error:
        raise WherryError(f"cannot join Ray at {address} ({error}); {_REMEDY}") from None


def _require_listener(address: str) -> None:
    """Checks that something listens there, since Ray itself would go on trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("that is no host and port")
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except (OSError, ValueError) as error:
        cause = "ray:// cannot stream" if address.startswith("ray://") else error
        raise WherryError(f"cannot join Ray at {address} ({cause}); {_REMEDY}") from None


def _start_own(folder: Path) -> None:
    home = str(Path.home())
    # Without this file in its home, Ray asks three clouds' metadata services where it is.
    write_atomically(folder / "ray_bootstrap_config.yaml", b"{}")
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        # On any system, this keeps Ray to the loopback address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Whoever can reach Ray can run code in it.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",
    )
    import ray

    try:
        ray.init(
            OWN,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
        )
    except Exception as error:
        raise WherryError(
            f"Ray did not start ({error}); see its logs, or leave --ray out"
        ) from None
    finally:
        os.environ["HOME"] = home

"""Listens for requests, as `wherry serve` or for the lifetime of one command."""

import asyncio
import errno
import ipaddress
import logging
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from wherry.api.app import make_app
from wherry.api.context import ServerState
from wherry.api.key import KeyCheck
from wherry.api.observability.tracer import Tracer
from wherry.api.origin import OriginCheck
from wherry.api.shutdown import Shutdown
from wherry.cluster import start_cluster
from wherry.config import Address, Config
from wherry.errors import WherryError, out_of_files
from wherry.hosting.host import ServerHost
from wherry.hosting.process_host import ProcessHost
from wherry.service.service import Service
from wherry.store.store import Store
from wherry.system.logs import log_to_stderr
from wherry.system.platforms import PLATFORM
from wherry.version import VERSION

_log = logging.getLogger(__name__)
# How long open requests may go on after the server is told to stop.
_GRACE_SECONDS = 5
_QUIET_SECONDS = 60


class _Server(uvicorn.Server):
    """A server that sleeps until it is stopped, where uvicorn's wakes ten times a second."""

    def __init__(self, config: uvicorn.Config, shutdown: Shutdown) -> None:
        super().__init__(config)
        self._shutdown = shutdown
        self._stopped: Future[None] = Future()
        self._quiet_until = 0.0

    async def main_loop(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._report)
        await asyncio.wrap_future(self._stopped)
        self._shutdown.begin(_GRACE_SECONDS)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self.stop()

    def stop(self) -> None:
        with suppress(InvalidStateError):
            self._stopped.set_result(None)

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Spares the log thousands of tracebacks a second when file descriptors run out."""
        if not (busy := out_of_files(context.get("exception"))):
            loop.default_exception_handler(context)
        elif time.perf_counter() > self._quiet_until:
            self._quiet_until = time.perf_counter() + _QUIET_SECONDS
            _log.warning("new connections have to wait: %s", busy)


def serve(config: Config, ray_address: str | None = None, replicas: int | None = None) -> None:
    log_to_stderr(logging.INFO, config.engine.debug)
    address, key, tls = config.server.address, config.server.api_key, config.server.tls
    if config.server.requires_key and not key:
        raise WherryError(
            "this server needs a key; set WHERRY_API_KEY, or WHERRY_REQUIRE_KEY=0 to let all who "
            "can reach it run and delete models"
        )
    if tls:
        _check_tls(*tls)
        address = address._replace(scheme="https")
    listener, root = _listen(address), config.store.root
    cluster = start_cluster(ray_address, replicas, config) if ray_address else None
    server = _server(listener, config, cluster or ProcessHost(config.hosting))
    _log.info("wherry %s is listening on %s, with models in %s", VERSION, address.url, root)
    if not _is_loopback(listener) and not key:
        _log.warning("other machines can reach this server and use it freely; set WHERRY_API_KEY")
    if address.scheme == "https" and not tls:
        _log.warning(
            "the server speaks plain HTTP; for TLS, set WHERRY_TLS_CERT and WHERRY_TLS_KEY"
        )
    for warning in config.warnings:
        _log.warning("%s", warning)
    server.run([listener])


@contextmanager
def private_server(config: Config) -> Iterator[tuple[Address, str]]:
    """A server on a free port, with a key that only this process knows."""
    log_to_stderr(logging.WARNING, config.engine.debug)
    listener, key = _listen(Address(port=0)), secrets.token_urlsafe()
    config = replace(config, server=replace(config.server, api_key=key, tls=None))
    server = _server(listener, config, ProcessHost(config.hosting))
    thread = threading.Thread(target=server.run, args=([listener],), name="wherry-server")
    thread.start()
    try:
        yield Address(port=listener.getsockname()[1]), key
    finally:
        server.stop()
        thread.join()


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family, backlog=2048)
    except OSError as error:
        remedy = "stop the Ollama or wherry that is there, or " * (error.errno == errno.EADDRINUSE)
        cause = str(error.strerror).partition(" (")[0]
        raise WherryError(
            f"cannot listen on {address.host}:{address.port} ({cause}); "
            f"{remedy}set WHERRY_HOST to another address"
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the one before to be acked.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _check_tls(certificate: Path, key: Path) -> None:
    try:
        # With no password given, OpenSSL would ask for one at the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise WherryError(
            f"cannot serve TLS with {certificate} and {key} ({error.strerror or error}); "
            "WHERRY_TLS_CERT and WHERRY_TLS_KEY must name a PEM certificate and its unencrypted key"
        ) from None


def _server(listener: socket.socket, config: Config, host: ServerHost) -> _Server:
    PLATFORM.prepare_server()
    own, tls = config.server, config.server.tls
    service = Service(Store(config.store), host, config.engine)
    state = ServerState(service, host, Tracer(own.sends_spans))
    app: ASGIApp = make_app(state)
    if own.api_key:
        # Inside the origin check, since a browser's preflight carries no key.
        app = KeyCheck(app, own.api_key)
    app = OriginCheck(app, own.origins, own.address.host, _is_loopback(listener))
    served = uvicorn.Config(
        state.tracer.around(app),
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        # Left to itself, uvicorn takes up other loops and parsers that happen to be installed.
        loop="asyncio",
        http="h11",
        ws="none",
        # Clients keep idle connections for a while, and fail if one is closed as they reuse it.
        timeout_keep_alive=120,
        # Only a client that has stopped reading is still there by then.
        timeout_graceful_shutdown=_GRACE_SECONDS + 2,
    )
    return _Server(served, state.shutdown)

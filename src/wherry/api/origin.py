"""Keeps web pages from using the server: Origin and Host checks, and CORS for those let in."""

import ipaddress
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from wherry.api.endpoint import json_response

_LOCAL_PAGES = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_APP_SCHEMES = ("app", "file", "tauri", "vscode-webview", "vscode-file")
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


class OriginCheck:
    """On a loopback listener, a foreign Host means a page whose name was pointed here."""

    def __init__(
        self, app: ASGIApp, origins: Sequence[str], own_name: str, checks_host: bool
    ) -> None:
        """`own_name` is the host that the server was told to listen on."""
        self._origins, self._own_name, self._checks_host = origins, own_name, checks_host
        # Any origin that gets this far has been let in.
        self._app = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST", "DELETE", "HEAD", "OPTIONS"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("X-Request-Id", "Request-Id"),
            max_age=43200,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if problem := self._problem(
                scope["scheme"], headers.get("host", ""), headers.get("origin")
            ):
                app = json_response({"error": problem}, 403)
        await app(scope, receive, send)

    def _problem(self, scheme: str, host: str, origin: str | None) -> str | None:
        name = _parts(f"//{host}")[1]
        is_own_host = name == self._own_name or _is_local_host(name)
        if self._checks_host and host and not is_own_host:
            return f"the host {host!r} is not this machine; use localhost, or set WHERRY_HOST"
        # Under any other name, a page that shares its origin with the server may be a stranger's.
        if is_own_host and origin and origin.lower() == f"{scheme}://{host.lower()}":
            return None
        if origin and not self._admits(origin.lower()):
            return f"pages from {origin!r} may not use this server; add it to WHERRY_ORIGINS"
        return None

    def _admits(self, origin: str) -> bool:
        scheme, host = _parts(origin)
        return (
            scheme in _APP_SCHEMES
            or (scheme in ("http", "https") and host in _LOCAL_PAGES)
            or any(fnmatchcase(origin, allowed.replace("[", "[[]")) for allowed in self._origins)
        )


def _parts(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or ""
    except ValueError:
        return "", ""


def _is_local_host(host: str) -> bool:
    try:
        # An address cannot be pointed elsewhere, as a name can.
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return host in ("localhost", socket.gethostname().lower()) or host.endswith(_LOCAL_DOMAINS)

"""Refuses requests that lack the server's API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from wherry.api.app import refusal
from wherry.api.callers import offered_keys
from wherry.api.observability.page import FILES, page_file
from wherry.api.statuses import Failure

# The page's scripts hold nothing of this server's, and it needs them to ask for the key.
_OPEN_PATHS = ("/healthz", "/readyz", *(f"/ui/{name}" for name in FILES))
_REFUSED = Failure(
    "the API key is missing or wrong; send the server's WHERRY_API_KEY as a Bearer token or in "
    "x-api-key, or set it for the wherry command",
    401,
)


class KeyCheck:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._admits(scope):
            is_page = scope["path"] == "/ui"
            app = page_file(status=_REFUSED.status) if is_page else refusal(scope["path"], _REFUSED)
            # For Basic, a browser asks its user, and then sends it with the page's own requests.
            scheme = "Basic" if is_page else "Bearer"
            app.headers["WWW-Authenticate"] = f'{scheme} realm="wherry"'
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        return scope["path"] in _OPEN_PATHS or any(
            hmac.compare_digest(key, self._key) for key in offered_keys(Headers(scope=scope))
        )

"""Serves the page's files."""

from importlib.resources import files

from starlette.responses import Response

from wherry.errors import NotFoundError

_SCRIPTS = ("page", "elements", "server", "figures", "models", "requests", "chat")
FILES = {"page.css": "text/css", **{f"{name}.js": "text/javascript" for name in _SCRIPTS}}
# Whatever a model writes, the page runs no script but its own, and reaches no other server.
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"


def page_file(name: str = "", status: int = 200) -> Response:
    """With no name, the page itself."""
    if name and name not in FILES:
        raise NotFoundError("the page has no such file; open /ui")
    content = files(__name__).joinpath(name or "index.html").read_bytes()
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return Response(content, status, headers, FILES.get(name, "text/html"))

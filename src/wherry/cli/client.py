"""A client of the HTTP API. It uses only the standard library, which is quick to import."""

import http.client
import json
import ssl
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from wherry.api.statuses import Failure
from wherry.cli.terminal import note
from wherry.config import ClientConfig, Config
from wherry.errors import RequestError, WherryError

Json = dict[str, Any]
_Body = bytes | Iterable[bytes] | None
_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1", "0.0.0.0", "::")
_CONNECT_SECONDS = 10


class NoServerError(WherryError):
    pass


class Client:
    def __init__(self, config: ClientConfig) -> None:
        self.config, self.address, self.key = config, config.address, config.api_key
        self.headers = {"Content-Type": "application/json"}
        if self.key:
            self.headers["Authorization"] = f"Bearer {self.key}"
        self.last_request_id = ""

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        with self._open(method, path, _encoded(body)) as response:
            return self._document(response.read() or b"{}")

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Closing the iterator closes the connection, which cancels the request."""
        with self._open("POST", path, _encoded(body)) as response:
            document: Json = {}
            for line in response:
                yield (document := self._document(line))
            if not document.get("done") and document.get("status") != "success":
                raise WherryError("the server stopped in the middle of its reply; see its log")

    def upload(self, digest: str, pieces: Iterable[bytes]) -> None:
        with self._open("POST", f"/api/blobs/{digest}", pieces):
            pass

    def connect(self) -> http.client.HTTPConnection:
        address = self.address
        kind = (
            http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        )
        connection = kind(address.client_host, address.port, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except ssl.SSLError as error:
            raise WherryError(
                f"TLS to {address.url} failed ({error.strerror}); check the scheme in "
                "WHERRY_HOST, or name the server's certificate in SSL_CERT_FILE"
            ) from None
        except OSError as error:
            raise NoServerError(
                f"no server answers at {address.url} ({error.strerror or error}); "
                "start one with `wherry serve`, or set WHERRY_HOST"
            ) from None
        # A load or a long prompt can take any time.
        connection.timeout = None
        connection.sock.settimeout(None)
        return connection

    @contextmanager
    def exchange(
        self, connection: http.client.HTTPConnection, method: str, path: str, body: _Body
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            connection.request(method, self.address.path + path, body, self.headers)
            yield connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            raise WherryError(
                f"the connection to {self.address.url} broke ({error!r}); see the server's log"
            ) from None

    @contextmanager
    def _open(self, method: str, path: str, body: _Body) -> Iterator[http.client.HTTPResponse]:
        with (
            closing(self.connect()) as connection,
            self.exchange(connection, method, path, body) as response,
        ):
            self.last_request_id = response.getheader("X-Request-Id", "")
            if response.status >= 400:
                raise Failure(_complaint(response), response.status).error()
            yield response

    def _document(self, data: bytes) -> Json:
        try:
            document: Json = dict(json.loads(data))
        except (ValueError, TypeError):
            raise WherryError(
                f"{self.address.url} is not a wherry server; check WHERRY_HOST"
            ) from None
        if "error" in document:
            raise WherryError(str(document["error"]))
        return document


def _encoded(body: Json | None) -> bytes | None:
    try:
        return None if body is None else json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RequestError(
            "an argument or a file's name is not UTF-8; convert it to UTF-8"
        ) from None


def _complaint(response: http.client.HTTPResponse) -> str:
    try:
        return str(json.loads(response.read())["error"])
    except (ValueError, LookupError, TypeError):
        return f"the server answered {response.status} {response.reason}"


def running_server() -> Client:
    return Client(ClientConfig.from_env())


@contextmanager
def any_server() -> Iterator[Client]:
    """The server that is listening, or else one that lasts as long as this command."""
    address = (client := running_server()).address
    try:
        is_ours = "wherry" in client.call("GET", "/api/version")
    except NoServerError:
        if address.host not in _LOCAL_HOSTS:
            raise
    else:
        if is_ours or client.config.is_address_chosen:
            yield client
            return
        note(f"Ollama is listening at {address.url}, so wherry uses a server of its own")
    from wherry.api.server import private_server

    with private_server(Config.from_env()) as (address, key):
        yield Client(replace(client.config, address=address, api_key=key))

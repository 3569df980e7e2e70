"""A connection to one repository of a registry that speaks Ollama's protocol."""

import platform
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import httpx

from wherry.config import StoreConfig
from wherry.errors import ModelFileError, NotFoundError, RegistryError, WherryError
from wherry.store import identity
from wherry.store.names import ModelName
from wherry.store.retries import TransientError, transient
from wherry.version import OLLAMA_API_VERSION, VERSION

# Also how long a download may stall before its range is asked for again.
TIMEOUT_SECONDS = 30
_MAX_DOCUMENT_BYTES = 8 << 20

# Opens a GET of a file, with the given extra headers.
Opener = Callable[[dict[str, str]], AbstractContextManager[httpx.Response]]


@contextmanager
def http_client(config: StoreConfig, host: str) -> Iterator[httpx.Client]:
    """The client follows redirects, and drops Authorization if one leads to another host."""
    # Registries refuse clients whose Ollama version is too old for a model.
    system = f"{platform.machine()} {platform.system().lower()}"
    agent = f"ollama/{OLLAMA_API_VERSION} ({system}) wherry/{VERSION}"
    try:
        client = httpx.Client(
            follow_redirects=True, timeout=TIMEOUT_SECONDS, headers={"User-Agent": agent}
        )
    except (ValueError, OSError, httpx.InvalidURL) as error:
        raise WherryError(
            f"the network's settings cannot be used ({error}); correct or unset "
            f"{' or '.join(config.network_variables)}"
        ) from None
    try:
        with client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TransientError(
            f"{host} cannot be reached ({error}); check the network, and for a registry that "
            "speaks plain HTTP add --insecure"
        ) from None


def check_response(
    response: httpx.Response, wanted: object, how_to_sign_in: Callable[[], str]
) -> None:
    status, host = response.status_code, response.url.host
    if status == 404:
        raise NotFoundError(f"{wanted} not found on {host}; check the name and the tag")
    if status in (401, 403):
        raise RegistryError(f"{host} refused access to {wanted}; {how_to_sign_in()}")
    if status == 412:  # Its text says to download Ollama.
        raise ModelFileError(
            f"{host} serves {wanted} only to versions of Ollama after {OLLAMA_API_VERSION}, which "
            f"wherry {VERSION} matches; upgrade wherry, or pull the model's GGUF from hf.co"
        )
    if status >= 400:
        detail = next(response.iter_bytes(300), b"").decode(errors="replace").strip()
        message = f"{host} answered {status} for {wanted}: {detail}"
        if status >= 500 or status in (408, 429):
            raise transient(message, status, response.headers.get("Retry-After"))
        raise RegistryError(message)


def read_document(response: httpx.Response) -> bytes:
    data = bytearray()
    for piece in response.iter_bytes():
        data += piece
        if len(data) > _MAX_DOCUMENT_BYTES:
            raise RegistryError(
                f"{response.url.host} sent an endless reply; check the model's name"
            )
    return bytes(data)


def start_of(open_file: Opener, size: int) -> bytes:
    """A file's first bytes, whether or not its host honours a range."""
    data = bytearray()
    with open_file({"Range": f"bytes=0-{size - 1}"}) as response:
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= size:
                break
    return bytes(data)


class Repository:
    def __init__(
        self, config: StoreConfig, client: httpx.Client, name: ModelName, insecure: bool
    ) -> None:
        self.name, self._config = name, config
        scheme = "http" if insecure else "https"
        self._base = httpx.URL(f"{scheme}://{name.host}/v2/{name.namespace}/{name.model}/")
        self._client = client
        self._token = ""

    @contextmanager
    def open(
        self,
        method: str,
        path: str | httpx.URL,
        headers: dict[str, str] | None = None,
        body: Callable[[], Iterable[bytes]] | None = None,
    ) -> Iterator[httpx.Response]:
        """`path` is relative to the repository. A request with a body follows no redirect."""
        url = self._base.join(path)
        is_registry = (url.scheme, url.netloc) == (self._base.scheme, self._base.netloc)
        for may_sign_in in (is_registry, False):
            bearer = (
                {"Authorization": f"Bearer {self._token}"} if self._token and is_registry else {}
            )
            with self._client.stream(
                method,
                url,
                headers=(headers or {}) | bearer,
                content=body and body(),
                follow_redirects=body is None,
            ) as response:
                if not (response.status_code == 401 and may_sign_in):
                    check_response(response, self.name, self._how_to_sign_in)
                    yield response
                    return
            self._sign_in(response.headers.get("WWW-Authenticate", ""))

    def _sign_in(self, challenge: str) -> None:
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = httpx.URL(fields.get("realm", ""))
        if realm.netloc != self._base.netloc or realm.scheme not in ("https", self._base.scheme):
            raise RegistryError(
                f"{self.name.host} asks to sign in at {str(realm)!r}, which is another site; "
                "wherry signs in only at the registry itself"
            )
        query = [*realm.params.multi_items(), ("service", fields.get("service", ""))]
        query += [("scope", scope) for scope in fields.get("scope", "").split()]
        query += [("ts", str(int(time.time()))), ("nonce", secrets.token_urlsafe(16))]
        url = realm.copy_with(params=sorted(query, key=lambda pair: pair[0]))
        response = self._client.get(
            url, headers={"Authorization": identity.authorization(self._config, str(url))}
        )
        check_response(response, self.name, self._how_to_sign_in)
        try:
            self._token = str(response.json()["token"])
        except (ValueError, LookupError, TypeError):
            raise RegistryError(f"{self.name.host} gave no token; check the model's name") from None

    def _how_to_sign_in(self) -> str:
        key = identity.public_key(self._config)
        return f"check the name, and add this key to your account there: {key}"

"""The settings, which are read from the environment here alone, and then passed in.

Each is WHERRY_X, falling back to OLLAMA_X. A command, a server and the library each read only
their own part, so that a server's wrong setting stops no client.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from wherry.errors import RequestError, WherryError
from wherry.units import parse_keep_alive, parse_size

T = TypeVar("T")
Env = Mapping[str, str]
CacheFormat = Literal["f16", "q8_0"]

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_WITHOUT_EFFECT = (
    *("FLASH_ATTENTION", "SCHED_SPREAD", "LLM_LIBRARY", "VULKAN"),
    *("NEW_ENGINE", "MULTIUSER_CACHE", "REMOTES", "MAX_TRANSFER_STREAMS", "DEBUG_LOG_REQUESTS"),
)
# These say how models are run. Those that name a folder are each node's own.
_FOR_REPLICAS = (
    *("KEEP_ALIVE", "LOAD_TIMEOUT", "STALL_TIMEOUT", "CONTEXT_LENGTH", "NUM_PARALLEL", "MAX_QUEUE"),
    *("MAX_LOADED_MODELS", "MEMORY", "DISK_CACHE", "THREADS", "KV_CACHE_TYPE", "BACKEND", "DEBUG"),
    *("GPU_OVERHEAD", "CPU_ISA", "WEIGHT_CACHE"),
)


class Address(NamedTuple):
    scheme: str = "http"
    host: str = "127.0.0.1"
    port: int = 11434
    path: str = ""

    @property
    def client_host(self) -> str:
        """The host at which a client finds the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        host = self.client_host
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"


@dataclass(frozen=True)
class EngineConfig:
    """The settings by which a model is loaded and run. A runner gets them in its first command."""

    # It holds only what can be made again.
    cache_folder: Path
    triton_cache: Path
    triton_interprets: bool
    # Whether CUDA is told which GPUs it may use, and those that Vulkan may, if it is told.
    restricts_cuda: bool
    vulkan_devices: tuple[int, ...] | None
    max_sequences: int
    kv_format: CacheFormat
    gpu_overhead: int
    disk_cache_bytes: int
    weight_cache_bytes: int
    debug: bool
    # Each is None if the choice is left to wherry.
    backend: str | None
    cpu_isa: str | None
    threads: int | None
    memory: int | None
    context_length: int | None

    @classmethod
    def from_env(cls, env: Env = os.environ) -> Self:
        cache = _cache_folder(env)
        return cls(
            cache_folder=cache,
            triton_cache=Path(env.get("TRITON_CACHE_DIR") or cache / "triton"),
            triton_interprets=_is_on(env, "TRITON_INTERPRET"),
            restricts_cuda="CUDA_VISIBLE_DEVICES" in env,
            vulkan_devices=_indexes(env.get("GGML_VK_VISIBLE_DEVICES")),
            max_sequences=_read(env, "NUM_PARALLEL", _count, 0) or 64,
            kv_format="f16" if _kv_cache_type(env) == "f16" else "q8_0",
            gpu_overhead=_read(env, "GPU_OVERHEAD", parse_size, 0),
            disk_cache_bytes=_read(env, "DISK_CACHE", parse_size, 0),
            weight_cache_bytes=_read(env, "WEIGHT_CACHE", parse_size, 32 * 10**9),
            debug=_read(env, "DEBUG", _flag, False),
            backend=_read(env, "BACKEND", _one_of("cpu", "cuda", "wgpu"), None),
            cpu_isa=_read(env, "CPU_ISA", str.lower, None),
            threads=_read(env, "THREADS", _count, 0) or None,
            memory=_read(env, "MEMORY", parse_size, 0) or None,
            context_length=_read(env, "CONTEXT_LENGTH", _count, 0) or None,
        )

    def with_threads(self, threads: int | None) -> Self:
        """A copy with the threads that a request or a caller asks for, if any."""
        return replace(self, threads=threads or self.threads)


@dataclass(frozen=True)
class StoreConfig:
    """The store's folders, and what a pull or a push needs to reach a registry."""

    root: Path
    # Ollama's stores, which are read and never changed.
    borrowed: tuple[Path, ...]
    ollama_key: Path
    own_key: Path
    is_hub_offline: bool
    # The variables that are set, of those that the HTTP client reads by itself.
    network_variables: tuple[str, ...]

    @classmethod
    def from_env(cls, env: Env = os.environ) -> Self:
        chosen = _read(env, "MODELS", _path, None)
        ollamas, own = Path.home() / ".ollama", Path.home() / ".wherry"
        return cls(
            root=chosen or own / "models",
            borrowed=() if chosen else (ollamas / "models", _SERVICE_STORE),
            ollama_key=ollamas / "id_ed25519",
            own_key=own / "id_ed25519",
            is_hub_offline=_is_on(env, "HF_HUB_OFFLINE"),
            network_variables=tuple(
                name for name in env if name.upper().endswith("_PROXY") or "SSL_CERT_" in name
            ),
        )


@dataclass(frozen=True)
class HostingConfig:
    """The limits on loaded models and waiting requests. Times are seconds."""

    keep_alive: float
    load_timeout: float
    stall_timeout: float
    max_queue: int
    max_loaded_models: int | None

    @classmethod
    def from_env(cls, env: Env = os.environ) -> Self:
        return cls(
            keep_alive=_read(env, "KEEP_ALIVE", parse_keep_alive, 300.0),
            load_timeout=_read(env, "LOAD_TIMEOUT", parse_keep_alive, 300.0) or math.inf,
            stall_timeout=_read(env, "STALL_TIMEOUT", parse_keep_alive, 600.0) or math.inf,
            max_queue=_read(env, "MAX_QUEUE", _count, 0) or 512,
            max_loaded_models=_read(env, "MAX_LOADED_MODELS", _count, 0) or None,
        )


@dataclass(frozen=True)
class ServerConfig:
    """The address at which the server listens, and the rules for whom it lets in."""

    address: Address
    origins: tuple[str, ...]
    api_key: str | None
    requires_key: bool
    # The certificate, and its key.
    tls: tuple[Path, Path] | None
    sends_spans: bool

    @classmethod
    def from_env(cls, env: Env = os.environ) -> Self:
        certificate, key = (_read(env, name, _path, None) for name in ("TLS_CERT", "TLS_KEY"))
        if bool(certificate) != bool(key):
            raise WherryError("only one of WHERRY_TLS_CERT and WHERRY_TLS_KEY is set; set both")
        endpoints = (f"OTEL_EXPORTER_OTLP_{part}ENDPOINT" for part in ("", "TRACES_"))
        return cls(
            address=_read(env, "HOST", _address, Address()),
            origins=_read(env, "ORIGINS", _origins, ()),
            api_key=_api_key(env),
            requires_key=_read(env, "REQUIRE_KEY", _flag, False, prefixes=("WHERRY",)),
            tls=(certificate, key) if certificate and key else None,
            sends_spans=any(map(env.get, endpoints)),
        )


@dataclass(frozen=True)
class Config:
    """The settings of a server, or of a replica."""

    server: ServerConfig
    hosting: HostingConfig
    engine: EngineConfig
    store: StoreConfig
    # These are about those of Ollama's settings that ask for parts that wherry does not have.
    warnings: tuple[str, ...]
    # The settings that were given, and that go before a node's own.
    replica_env: dict[str, str]

    @classmethod
    def from_env(cls, env: Env = os.environ) -> Self:
        unused = filter(env.get, map("OLLAMA_{}".format, _WITHOUT_EFFECT))
        warnings = [f"{name} has no effect in wherry" for name in unused]
        if _kv_cache_type(env) == "q4_0":
            warnings.append("KV_CACHE_TYPE asks for q4_0, and wherry uses q8_0, its smallest")
        given = {f"WHERRY_{name}": _read(env, name, str, "") for name in _FOR_REPLICAS}
        return cls(
            ServerConfig.from_env(env),
            HostingConfig.from_env(env),
            EngineConfig.from_env(env),
            StoreConfig.from_env(env),
            tuple(warnings),
            {name: value for name, value in given.items() if value},
        )


@dataclass(frozen=True)
class ClientConfig:
    """The settings by which a command finds the server."""

    address: Address
    is_address_chosen: bool
    api_key: str | None
    cache_folder: Path
    history: Path
    keeps_history: bool

    @classmethod
    def from_env(cls, env: Env = os.environ) -> Self:
        address = _read(env, "HOST", _address, None)
        return cls(
            address=address or Address(),
            is_address_chosen=address is not None,
            api_key=_api_key(env),
            cache_folder=_cache_folder(env),
            history=Path.home() / ".wherry" / "history",
            keeps_history=not _read(env, "NOHISTORY", _flag, False),
        )


def node_env(overrides: Env) -> Env:
    """The environment from which a replica reads its settings: its node's, under the server's."""
    return {**os.environ, **overrides}


def expand_home(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise RequestError(
            f"{text} starts with the home of a user who does not exist; "
            f"for your own, write ~/{text[1:]}"
        ) from None


def _read(
    env: Env,
    name: str,
    parse: Callable[[str], T],
    default: T,
    prefixes: tuple[str, ...] = ("WHERRY", "OLLAMA"),
) -> T:
    for variable in (f"{prefix}_{name}" for prefix in prefixes):
        if text := env.get(variable, "").strip().strip("\"'").strip():
            try:
                return parse(text)
            except (ValueError, RequestError) as error:
                raise WherryError(f"{variable} is set wrongly: {error}") from None
    return default


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _indexes(text: str | None) -> tuple[int, ...] | None:
    """Reads a list of GPUs as Ollama does, where -1 or any other word is none of them."""
    words = None if text is None else text.replace(",", " ").split()
    return None if words is None else tuple(int(word) for word in words if word.isdecimal())


def _is_on(env: Env, variable: str) -> bool:
    """Reads another program's flag, which has no prefix."""
    return env.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is none of {', '.join(choices)}")
        return text.lower()

    return parse


def _cache_folder(env: Env) -> Path:
    base = Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return _read(env, "CACHE", _path, base / "wherry")


def _kv_cache_type(env: Env) -> str:
    return _read(env, "KV_CACHE_TYPE", _one_of("f16", "q8_0", "q4_0"), "f16")


def _api_key(env: Env) -> str | None:
    # OLLAMA_API_KEY is the key to Ollama's cloud, and must not be sent anywhere else.
    return _read(env, "API_KEY", _key, None, prefixes=("WHERRY",))


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key travels in a header, so use printable ASCII without spaces")
    return text


def _flag(text: str) -> bool:
    return text.lower() not in ("0", "f", "false", "no", "off")


def _path(text: str) -> Path:
    return expand_home(text).absolute()


def _address(text: str) -> Address:
    given, _, rest = text.rpartition("://")
    if (scheme := given.lower()) not in ("", "http", "https"):
        raise ValueError(f"the scheme {given!r} is neither http nor https")
    if re.fullmatch(r"[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", rest):
        rest = f"[{rest}]"
    parts = urlsplit(f"//{rest}")
    port = parts.port or {"http": 80, "https": 443}.get(scheme, Address().port)
    return Address(scheme or "http", parts.hostname or "0.0.0.0", port, parts.path.rstrip("/"))


def _origins(text: str) -> tuple[str, ...]:
    """Patterns for origins as browsers spell them: in lower case, with no path or usual port."""
    patterns = []
    for entry in re.findall(r"[^\s,\"']+", text.lower()):
        given, _, rest = entry.rpartition("://")
        host = rest.partition("/")[0]
        if not given and host.startswith("*"):
            patterns.append(host)
            continue
        for scheme in [given] if given else ["http", "https"]:
            usual_port = {"http": ":80", "https": ":443"}.get(scheme, "")
            patterns.append(f"{scheme}://{host.removesuffix(usual_port)}")
    return tuple(patterns)

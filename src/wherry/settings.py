"""Settings from the environment. Each is WHERRY_X, falling back to OLLAMA_X."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from wherry.errors import RequestError, WherryError
from wherry.system.files import expand_home
from wherry.units import parse_keep_alive, parse_size

T = TypeVar("T")

_WITHOUT_EFFECT = (
    *("FLASH_ATTENTION", "SCHED_SPREAD", "LLM_LIBRARY", "VULKAN"),
    *("NEW_ENGINE", "MULTIUSER_CACHE", "REMOTES", "MAX_TRANSFER_STREAMS", "DEBUG_LOG_REQUESTS"),
)
_OF_RUNNING = (
    *("KEEP_ALIVE", "LOAD_TIMEOUT", "STALL_TIMEOUT", "CONTEXT_LENGTH", "NUM_PARALLEL", "MAX_QUEUE"),
    *("MAX_LOADED_MODELS", "MEMORY", "DISK_CACHE", "THREADS", "KV_CACHE_TYPE", "BACKEND", "DEBUG"),
    *("GPU_OVERHEAD", "CPU_ISA"),
)


class Address(NamedTuple):
    scheme: str = "http"
    host: str = "127.0.0.1"
    port: int = 11434
    path: str = ""

    @property
    def client_host(self) -> str:
        """Where a client finds the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        host = self.client_host
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"


def _read(
    name: str,
    parse: Callable[[str], T],
    default: T,
    prefixes: tuple[str, ...] = ("WHERRY", "OLLAMA"),
) -> T:
    for variable in (f"{prefix}_{name}" for prefix in prefixes):
        if text := os.environ.get(variable, "").strip().strip("\"'").strip():
            try:
                return parse(text)
            except (ValueError, RequestError) as error:
                raise WherryError(f"{variable} is set wrongly: {error}") from None
    return default


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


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


def address() -> Address:
    return _read("HOST", _address, Address())


def models_folder() -> Path | None:
    """The store that the user chose, if any."""
    return _read("MODELS", _path, None)


def home_folder() -> Path:
    return Path.home() / ".wherry"


def cache_folder() -> Path:
    """Holds only what can be made again."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return _read("CACHE", _path, base / "wherry")


def origins() -> list[str]:
    return _read("ORIGINS", _origins, [])


def _origins(text: str) -> list[str]:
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
    return patterns


def api_key() -> str | None:
    # OLLAMA_API_KEY is the key to Ollama's cloud, and must not be sent anywhere else.
    return _read("API_KEY", _key, None, prefixes=("WHERRY",))


def requires_key() -> bool:
    return _read("REQUIRE_KEY", _flag, False, prefixes=("WHERRY",))


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key travels in a header, so use printable ASCII without spaces")
    return text


def tls_files() -> tuple[Path, Path] | None:
    """The certificate, and its key."""
    certificate, key = (_read(name, _path, None) for name in ("TLS_CERT", "TLS_KEY"))
    if certificate and key:
        return certificate, key
    if certificate or key:
        raise WherryError("only one of WHERRY_TLS_CERT and WHERRY_TLS_KEY is set; set both")
    return None


def stall_timeout() -> float:
    return _read("STALL_TIMEOUT", parse_keep_alive, 600.0) or float("inf")


def keep_alive() -> float:
    return _read("KEEP_ALIVE", parse_keep_alive, 300.0)


def load_timeout() -> float:
    return _read("LOAD_TIMEOUT", parse_keep_alive, 300.0) or float("inf")


def context_length() -> int | None:
    return _read("CONTEXT_LENGTH", _count, 0) or None


def max_parallel() -> int:
    return _read("NUM_PARALLEL", _count, 0) or 64


def max_loaded_models() -> int | None:
    return _read("MAX_LOADED_MODELS", _count, 0) or None


def max_queue() -> int:
    return _read("MAX_QUEUE", _count, 0) or 512


def memory_limit() -> int | None:
    return _read("MEMORY", parse_size, 0) or None


def disk_cache_bytes() -> int:
    return _read("DISK_CACHE", parse_size, 0)


def threads() -> int | None:
    return _read("THREADS", _count, 0) or None


def cache_format() -> Literal["f16", "q8_0"]:
    return "f16" if _read("KV_CACHE_TYPE", _cache_type, "f16") == "f16" else "q8_0"


def _cache_type(text: str) -> str:
    if text.lower() not in ("f16", "q8_0", "q4_0"):
        raise ValueError(f"{text!r} is neither f16 nor q8_0")
    return text.lower()


def backend() -> str | None:
    """The back end that the user insists on, if any."""
    return _read("BACKEND", _backend_name, None)


def _backend_name(text: str) -> str:
    if text.lower() not in ("cpu", "cuda"):
        raise ValueError(f"{text!r} is neither cpu nor cuda")
    return text.lower()


def gpu_overhead() -> int:
    return _read("GPU_OVERHEAD", parse_size, 0)


def cpu_isa() -> str | None:
    return _read("CPU_ISA", str.lower, None)


def sends_spans() -> bool:
    return any(os.environ.get(f"OTEL_EXPORTER_OTLP_{part}ENDPOINT") for part in ("", "TRACES_"))


def is_hub_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")


def network_variables() -> list[str]:
    """Those that are set, of the ones that the HTTP client reads."""
    return [name for name in os.environ if name.upper().endswith("_PROXY") or "SSL_CERT_" in name]


def debug() -> bool:
    return _read("DEBUG", _flag, False)


def keeps_history() -> bool:
    return not _read("NOHISTORY", _flag, False)


def is_address_chosen() -> bool:
    return _read("HOST", bool, False)


def for_replicas() -> dict[str, str]:
    """The settings that say how models are run. Those that name a folder are each node's own."""
    values = {f"WHERRY_{name}": _read(name, str, "") for name in _OF_RUNNING}
    return {name: value for name, value in values.items() if value}


def check() -> None:
    """A setting that is wrong stops the server as it starts, not some request much later."""
    for setting in (
        *(keep_alive, load_timeout, stall_timeout, context_length, max_parallel, max_loaded_models),
        *(max_queue, memory_limit, threads, cache_format, backend, gpu_overhead, disk_cache_bytes),
    ):
        setting()


def warnings() -> list[str]:
    """About those of Ollama's settings that ask for parts that wherry does not have."""
    given = [name for name in map("OLLAMA_{}".format, _WITHOUT_EFFECT) if os.environ.get(name)]
    found = [f"{name} has no effect in wherry" for name in given]
    if _read("KV_CACHE_TYPE", _cache_type, "f16") == "q4_0":
        found.append("KV_CACHE_TYPE asks for q4_0, and wherry uses q8_0, its smallest")
    return found

"""Sends one streamed request to an Ollama or OpenAI server, and notes when each part arrives."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import httpx

from wherry.cli.client import Json
from wherry.errors import RequestError, WherryError

# By what /api/version holds.
_KINDS = {b'"wherry"': "wherry", b'"version"': "ollama"}


@dataclass
class Timing:
    """One reply's times, in seconds on one clock. It is filled in as the reply comes."""

    start: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    end: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0

    @property
    def first(self) -> float:
        return self.arrivals[0] if self.arrivals else self.end


class Server:
    """A server that has /api/version is spoken to as Ollama, and any other as OpenAI."""

    def __init__(self, url: str, model: str, api_key: str | None, context: int) -> None:
        self.url, self.model, self._context = (
            url if "://" in url else f"http://{url}",
            model,
            context,
        )
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self._http = httpx.Client(
                base_url=self.url.rstrip("/").removesuffix("/v1"),
                headers=headers,
                timeout=httpx.Timeout(None, connect=10),
                limits=httpx.Limits(max_connections=None),
                trust_env=False,
            )
            reply = None if self.url.rstrip("/").endswith("/v1") else self._http.get("/api/version")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RequestError(f"no server answers at {url} ({error}); check the URL") from None
        version = reply.content if reply and reply.is_success else b""
        self.kind = next((kind for key, kind in _KINDS.items() if key in version), "openai")
        self.request_ids: list[str] = []
        self.label = f"{self.kind} {self._http.base_url.netloc.decode()}"

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> Json:
        try:
            return dict(self._http.get(path).raise_for_status().json())
        except httpx.HTTPError as error:
            raise self._failure(error) from None

    def stream(self, prompt: str, tokens: int, timing: Timing) -> Iterator[None]:
        """Yields after each piece of text. Closing the iterator cancels the request."""
        for document in self._documents(*self._request(prompt, tokens)):
            usage = document.get("usage") or {}
            timing.prompt_tokens = document.get("prompt_eval_count") or usage.get(
                "prompt_tokens", timing.prompt_tokens
            )
            counted = document.get("eval_count") or usage.get("completion_tokens", 0)
            if document.get("response") or any(
                c.get("text") for c in document.get("choices") or []
            ):
                timing.arrivals.append(time.perf_counter())
                yield
            timing.output_tokens = max(timing.output_tokens, counted, len(timing.arrivals))
        timing.end = time.perf_counter()

    def _request(self, prompt: str, tokens: int) -> tuple[str, Json]:
        body = {"model": self.model, "prompt": prompt, "stream": True}
        if self.kind == "openai":
            usage = {"stream_options": {"include_usage": True}}
            return "/v1/completions", body | usage | {"max_tokens": tokens, "temperature": 1.0}
        options = {"num_predict": tokens, "num_ctx": self._context, "temperature": 1.0}
        # Only the number of tokens matters here, and the reply tells it.
        fitting = {"truncate": True, "shift": True}
        return "/api/generate", body | fitting | {"raw": True, "options": options}

    def _documents(self, path: str, body: Json) -> Iterator[Json]:
        try:
            with self._http.stream("POST", path, json=body) as response:
                if not response.is_success:
                    detail = response.read()[:300].decode(errors="replace")
                    raise WherryError(f"{self.label} answered {response.status_code}: {detail}")
                self.request_ids.append(response.headers.get("X-Request-Id", ""))
                for line in response.iter_lines():
                    if (text := line.removeprefix("data:").strip()).startswith("{"):
                        if error := (document := json.loads(text)).get("error"):
                            raise WherryError(f"{self.label} failed: {error}")
                        yield document
        except (httpx.HTTPError, ValueError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> WherryError:
        return WherryError(f"{self.label} failed ({error}); check the URL, and its log")

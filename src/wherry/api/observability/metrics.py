"""The metrics at /metrics."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from wherry.api.observability.trace import HttpTrace
from wherry.protocol.messages import Json

_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_GAUGES = {
    "requests_running": "Requests that are being computed.",
    "requests_waiting": "Requests that wait for a load, a place in the batch, or cache.",
    "kv_cache_usage_ratio": "The part of the cache that running requests hold.",
    "memory_bytes": "The model's size, as /api/ps gives it.",
}


class Metrics:
    """A model's name becomes a label only once it has been found in the store."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model", *labels], "wherry", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, ["model"], "wherry", registry=registry, buckets=buckets)

        self._gaps = histogram("inter_token_latency_seconds", "Between a stream's texts.", _GAPS)
        self._first = histogram("time_to_first_token_seconds", "From a request's arrival.", _WAITS)
        self._loads = histogram("load_duration_seconds", "Of loads that succeeded.", _WAITS)
        self._load_count = counter("loads", "Loads that succeeded.")
        self._requests = counter("requests", "Requests that named a model.")
        self._errors = counter(
            "errors", "Requests that failed. 499 is a client that left.", "status"
        )
        self._phases = counter("phase_seconds", "The time of requests, by phase.", "phase")
        self._tokens = {
            "prompt_tokens": [
                counter("prompt_tokens", "Tokens of prompts, cached or not."),
                counter("prefix_cache_queries", "Tokens of prompts that were looked up."),
            ],
            "cached_tokens": [counter("prefix_cache_hits", "Tokens of prompts that were found.")],
            "output_tokens": [counter("generated_tokens", "Tokens of replies.")],
        }
        self._facts = {
            "preemptions": counter("preemptions", "Times that a request lost its cache to others."),
            "draft_tokens": counter("spec_decode_num_draft_tokens", "Draft tokens proposed."),
            "accepted_tokens": counter("spec_decode_num_accepted_tokens", "Those accepted."),
        }
        self._gauges = {
            name: Gauge(name, text, ["model"], "wherry", registry=registry)
            for name, text in _GAUGES.items()
        }

    def count_gap(self, model: str, seconds: float) -> None:
        self._gaps.labels(model).observe(seconds)

    def count_load(self, model: str, seconds: float) -> None:
        self._load_count.labels(model).inc()
        self._loads.labels(model).observe(seconds)

    def count(self, trace: HttpTrace) -> None:
        model = trace.model
        if trace.status >= 400:
            self._errors.labels(model, trace.status).inc()
        if not model:
            return
        self._requests.labels(model).inc()
        if trace.first_token:
            self._first.labels(model).observe(trace.first_token / 1e9)
        for name, counters in self._tokens.items():
            for counter in counters:
                counter.labels(model).inc(trace.counts[name])
        for name, counter in self._facts.items():
            counter.labels(model).inc(sum(phase.facts.get(name, 0) for phase in trace.phases))
        for phase in trace.phases:
            self._phases.labels(model, phase.name).inc(max(0, phase.duration) / 1e9)

    def text(self, loaded: Iterable[Json], loading: dict[str, int]) -> bytes:
        """`loaded` are the entries of /api/ps, and `loading` the requests that wait for others."""
        for gauge in self._gauges.values():
            gauge.clear()
        for model, waiting in loading.items():
            self._gauges["requests_waiting"].labels(model).set(waiting)
        for entry in (entry for entry in loaded if "pages" in entry):
            pages = entry["pages"]
            usage = (sum(pages.requests.values()) + pages.shared) / max(1, pages.total)
            values = entry["running"], entry["waiting"], usage, entry["size"]
            for gauge, value in zip(self._gauges.values(), values, strict=True):
                gauge.labels(entry["name"]).inc(value)
        return generate_latest(self._registry)

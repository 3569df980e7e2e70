"""Compares a wherry server's single requests with its machine's roofline."""

import statistics

from wherry.cli.bench.measure import Figures
from wherry.cli.bench.servers import Server
from wherry.cli.client import Json


def shares_of_limits(server: Server, request_ids: list[str]) -> Figures | None:
    """The shares reached. It is None for several devices or replicas, or empty replies."""
    traces = [server.get(f"/api/traces/{id}") for id in request_ids]
    reads, operations = _rates(traces, "decode", "bytes"), _rates(traces, "prefill", "operations")
    device, *others = traces[0]["devices"]
    most = server.get("/api/limits")["devices"].get(device)
    if others or not (most and reads and operations) or "replica" in traces[0]:
        return None
    return {
        "decode_bytes_per_s": statistics.median(reads),
        "most_bytes_per_s": most["bytes_per_s"],
        "prompt_multiply_adds_per_s": statistics.median(operations) / 2,
        "most_multiply_adds_per_s": most["operations_per_s"] / 2,
    }


def _rates(traces: list[Json], name: str, kind: str) -> list[float]:
    phases = (phase for trace in traces for phase in trace["phases"] if phase["name"] == name)
    amounts = ((phase["facts"]["steps"][kind], phase["duration"]) for phase in phases)
    return [1e9 * amount / duration for amount, duration in amounts if amount]

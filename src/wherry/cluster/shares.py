"""Divides a cluster's processors and GPUs among its replicas."""

import math
from typing import NamedTuple

from wherry.errors import WherryError

# Ray counts resources in ten thousandths.
_FINEST = 10_000


class Resources(NamedTuple):
    cpus: float
    gpus: float = 0


def share_out(nodes: list[Resources], replicas: int | None) -> tuple[int, Resources]:
    """The number of replicas, and what each reserves: so much that they have to spread."""
    nodes = [node for node in nodes if node.cpus]
    if not nodes:
        raise WherryError("Ray has no node with a CPU; add one with `ray start --address`")
    gpus = int(sum(node.gpus for node in nodes))
    replicas = replicas or gpus or len(nodes)
    if not gpus:
        return replicas, Resources(_largest_part([node.cpus for node in nodes], replicas))
    if replicas > gpus:
        raise WherryError(
            f"{replicas} replicas need a GPU each, and Ray has {gpus}; "
            "lower --replicas, or set WHERRY_BACKEND=cpu"
        )
    each = _largest_part([node.gpus for node in nodes], replicas)
    cpus = min(node.cpus / (node.gpus // each) for node in nodes if node.gpus >= each)
    return replicas, Resources(_reservable(cpus), each)


def most_on(node: Resources, share: Resources, replicas: int) -> int:
    """The most replicas that Ray may put on one node."""
    fitting = (size // part for size, part in zip(node, share, strict=True) if part)
    return max(1, int(min(replicas, *fitting)))


def _largest_part(sizes: list[float], count: int) -> float:
    parts = sorted(size / ways for size in sizes for ways in range(1, count + 1))
    return _reservable(parts[-count])


def _reservable(amount: float) -> float:
    return math.floor(amount) or math.floor(amount * _FINEST) / _FINEST

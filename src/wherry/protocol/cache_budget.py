"""What an engine claims of the memory that all models' caches share, and what it is granted."""

from msgspec import Struct


class TowerClaim(Struct, frozen=True):
    """The memory of a vision tower, which its model's placement leaves out."""

    # Each claim has another, which its answer repeats.
    number: int
    device: str
    size: int
    is_loaded: bool = False


class TowerGrant(Struct, frozen=True):
    number: int
    # What can be had for the tower. If that is enough, the caches have made room.
    spare_bytes: int


class CacheGrant(Struct, frozen=True, tag=True):
    cache_bytes: int
    # The most that the cache could be granted now, which bounds a context.
    most_bytes: int
    tower: TowerGrant | None = None


class CacheClaim(Struct, frozen=True, tag=True):
    """Sizes of a cache, in bytes. The first four rise, and each matters less than the last."""

    # For the request that comes first.
    first: int
    # For all that are running, and the next that waits.
    needed: int
    # To keep the cached pages too.
    committed: int
    # To grow, with none of them evicted.
    wanted: int
    # What running requests have, and what the cache may have.
    held: int
    budget: int
    # The last grant that was heard. It is more than the budget if the memory could not be had.
    granted: int


class CacheReport(Struct, frozen=True, tag=True):
    claim: CacheClaim
    # The first request's priority and time of arrival, or else 0 and the time of the last step.
    rank: tuple[int, int]
    # The free bytes of the GPUs that it uses, by id, if they have just been measured.
    gpus: dict[str, int] = {}
    tower: TowerClaim | None = None

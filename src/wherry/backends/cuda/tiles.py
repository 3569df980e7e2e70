"""The tiles into which each kernel's work is cut for a GPU."""

from collections.abc import Iterable
from typing import NamedTuple

from wherry.backends.cuda.heads import Heads
from wherry.backends.cuda.packing import SLAB, Packing
from wherry.backends.devices import DeviceInfo
from wherry.graph.ops import Attention, Op
from wherry.units import ceil_div, power_of_two

MOST_SPLITS = 32
# Triton's interpreter spends its time on each operation, so it gets tiles that no GPU could hold.
_INTERPRETED_VALUES = 1 << 18
# What a program of four warps keeps in registers with ease.
_VALUES = 2048


class MatmulTile(NamedTuple):
    rows: int
    tokens: int
    # How many slabs are worked on side by side.
    splits: int
    warps: int
    # One more than the rounds of loads that are under way during the arithmetic.
    stages: int
    # For each thread.
    registers: int = 255


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# By the most tokens that each is for. Up to 32, reading the weights is the limit, and small tiles
# keep every processor reading. From 64 rows up, Hopper multiplies with whole groups of warps.
MATMULS = {
    8: MatmulTile(32, 8, 8, 8, 4, 128),
    32: MatmulTile(64, 16, 4, 8, 4),
    256: MatmulTile(64, 64, 1, 4, 4),
    1 << 31: MatmulTile(128, 128, 1, 8, 4),
}


def matmul_tokens(gpu: DeviceInfo, tokens: int) -> int:
    """The tokens in a tile, whatever the matrix."""
    return _usual_tile(gpu, tokens).tokens if gpu.capability else power_of_two(tokens, 8, 128)


def _usual_tile(gpu: DeviceInfo, tokens: int) -> MatmulTile:
    # For the B200, Triton 3.7 compiles the largest tile to nothing but a trap.
    tokens = min(tokens, 256) if gpu.capability // 10 == 10 else tokens
    return next(tile for most, tile in MATMULS.items() if tokens <= most)


def matmul_tile(
    gpu: DeviceInfo, packing: Packing, rows: int, slabs: int, tokens: int
) -> MatmulTile:
    if not gpu.capability:
        rows, tokens = power_of_two(rows, 16, 2048), matmul_tokens(gpu, tokens)
        splits = power_of_two(slabs, 1, max(1, _INTERPRETED_VALUES // (rows * max(16, tokens))))
        return MatmulTile(rows, tokens, splits, 4, 1)
    tile = _usual_tile(gpu, tokens)
    while _stage_bytes(packing, tile) * 2 > gpu.shared_bytes and tile.splits > 1:
        tile = tile._replace(splits=tile.splits // 2, warps=tile.warps // 2)
    # Groups of warps read their operands from shared memory while the next round arrives there.
    in_use = int(tile.splits == 1 and _has_warp_groups(gpu))
    room = gpu.shared_bytes // (1 + (tile.rows < 128 and gpu.shared_bytes > 128 << 10))
    rounds = room // _stage_bytes(packing, tile) - in_use
    return tile._replace(stages=max(2, min(tile.stages, rounds + 1)))


def _has_warp_groups(gpu: DeviceInfo) -> bool:
    return gpu.capability // 10 in (9, 10)


def _stage_bytes(packing: Packing, tile: MatmulTile) -> int:
    return tile.splits * (packing.size(tile.rows, SLAB) + 2 * SLAB * tile.tokens)


def attention_tile(gpu: DeviceInfo, heads: Heads, is_prompt: bool) -> AttentionTile:
    gqa_ratio = power_of_two(heads.gqa_ratio)
    if not gpu.capability:
        return AttentionTile(max(gqa_ratio, 128 if is_prompt else 16), 256, 4, 1)
    keys = min(64, (4096 if heads.is_bytes else 8192) // heads.columns)
    # Without groups of warps, both operands pass through registers, and 64 keys would spill.
    keys = max(16, min(keys, 32) if is_prompt and not _has_warp_groups(gpu) else keys)
    rows = max(16, gqa_ratio, min(64, 16384 // heads.columns) if is_prompt else 0)
    # The first stage fetches page numbers. Of keys and values, two rounds are under way, or one.
    stages = 5 if gpu.shared_bytes > 128 << 10 else 3
    return AttentionTile(rows, keys, 4 if heads.columns <= 128 else 8, stages)


def attention_programs(gpu: DeviceInfo) -> int:
    """The number of programs that keeps the GPU busy."""
    return 2 * gpu.processors if gpu.capability else 1


def attention_splits(gpu: DeviceInfo, programs: int) -> int:
    return max(1, min(MOST_SPLITS, attention_programs(gpu) // programs))


def rows_at_once(gpu: DeviceInfo, columns: int, most: int) -> int:
    """The rows that one program takes, in a kernel whose rows have `columns` values."""
    if gpu.capability:
        # The same for every step, so that the kernel is compiled once.
        return power_of_two(_VALUES // columns, 1, 8)
    return power_of_two(_INTERPRETED_VALUES // columns, 1, power_of_two(most))


def columns_at_once(gpu: DeviceInfo, rows: int, most: int) -> int:
    return rows_at_once(gpu, rows, most) if not gpu.capability else power_of_two(_VALUES // rows, 8)


def piles_at_once(gpu: DeviceInfo, depth: int, piles: int) -> int:
    """Eight neighbours make one read of memory."""
    return power_of_two(_INTERPRETED_VALUES // depth, 1, piles) if not gpu.capability else 8


def warps_for(values: int) -> int:
    return power_of_two(ceil_div(4 * values, _VALUES), 1, 16)


def span_tokens(gpu: DeviceInfo, ops: Iterable[Op]) -> tuple[int, int]:
    """The most tokens in a short span and in a long one, such that every op's tile holds them."""
    shapes = {Heads.of(op) for op in ops if isinstance(op, Attention)}
    short, long = (
        min((attention_tile(gpu, h, kind).rows // h.gqa_ratio for h in shapes), default=usual)
        for kind, usual in ((False, 1), (True, 1024))
    )
    return short, long

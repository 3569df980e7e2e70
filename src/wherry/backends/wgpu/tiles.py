"""The ways to cut a matmul into workgroups, and what is chosen for an adapter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from wherry.backends.devices import Speed
from wherry.backends.wgpu.kernels.shader import Features
from wherry.backends.wgpu.packing import TILE_ROWS

PROMPT_LANES = 2 * TILE_ROWS


class MatvecTile(NamedTuple):
    tokens: int
    lanes: int
    # For each lane.
    rows: int
    subgroups: bool = False

    def row_lanes(self, slabs: int) -> int:
        """The lanes that lie side by side along the rows. The others share out a row's slabs."""
        splits = 1 << slabs.bit_length() - 1
        # Sixteen rows' words fill a cache line.
        return min(max(self.lanes // splits, 16 // self.rows), TILE_ROWS // self.rows)


class PromptTile(NamedTuple):
    """A lane's part of the result."""

    own_rows: int
    own_tokens: int
    f16: bool = False

    @property
    def tokens(self) -> int:
        return self.own_tokens * self.own_rows * PROMPT_LANES // TILE_ROWS

    @property
    def workgroup_bytes(self) -> int:
        return 8 * TILE_ROWS * (8 if self.f16 else 16) + 9 * 16 * self.tokens + 64


class Tiles(NamedTuple):
    token: MatvecTile = MatvecTile(1, 64, 4)
    batch: MatvecTile = MatvecTile(4, 128, 2)
    prompt: PromptTile = PromptTile(4, 8)

    def for_tokens(self, tokens: int) -> MatvecTile | PromptTile:
        if tokens <= 16:
            return self.batch if tokens > 1 else self.token
        return self.prompt if tokens > 32 else PromptTile(4, 4, self.prompt.f16)


def candidates(features: Features, workgroup_bytes: int) -> list[list[Any]]:
    """The tiles that are worth timing, for each field of `Tiles`."""
    shapes = (64, 4), (128, 4), (128, 2), (256, 2), (128, 1)
    matvecs = [
        [MatvecTile(tokens, *shape, features.subgroups) for shape in shapes[:count]]
        + [MatvecTile(tokens, *shapes[0])] * features.subgroups
        for tokens, count in ((1, 5), (4, 3))
    ]
    prompts = [PromptTile(*own, features.f16) for own in ((4, 8), (8, 4), (8, 8))]
    prompts += [PromptTile(4, 8)] * features.f16
    return [*matvecs, [tile for tile in prompts if tile.workgroup_bytes <= workgroup_bytes]]


class Choices(NamedTuple):
    # None stands for all that the adapter offers.
    features: Features | None = None
    tiles: Tiles = Tiles()


class Findings(NamedTuple):
    """What a survey found. With a failed check, it went no further."""

    checks: dict[str, bool]
    choices: Choices = Choices()
    # The adapter's, and the processor's.
    speeds: tuple[Speed, Speed] | None = None

    def lines(self) -> Iterator[str]:
        results = (
            f"{name} {'passed' if is_right else 'FAILED'}" for name, is_right in self.checks.items()
        )
        yield f"self-check: {', '.join(results)}"
        if self.speeds:
            yield f"{self.choices.features}, {self.choices.tiles}"
            for name, (read, multiplied, seconds) in zip(
                ("it", "the CPU"), self.speeds, strict=True
            ):
                yield (
                    f"Q4_K on {name}: {read / 1e9:.3g} GB/s in decode, {multiplied / 1e9:.4g} G "
                    f"multiply-adds/s in prefill, {1e6 * seconds:.0f} microseconds for a small op"
                )

"""The shapes of a product's tiles, and the choice among them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from crosstie.backends import ceil_div
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.matrices import MatrixUnit

_MOST_PARTS = 64
_JOIN_COST, _PARTIAL_COST = 400_000, 100
"""In multiplications by one multiprocessor: a further launch, and a partial sum that is written and read again."""


class Counts(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


class Tiling(NamedTuple):
    """A group sums `rows` by `columns`, `depth` at a time. A thread, or a matrix unit's subgroup, has its own share."""

    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    slices: int = 1
    """How many threads share each sum."""
    stages: int = 2
    """How many steps shared memory holds. With two, a step needs one barrier."""
    speed: float = 1.0
    """When it fills the device, beside the fastest tiling in full precision."""
    unit: MatrixUnit | None = None

    @property
    def threads(self) -> int:
        shares = self.rows // self.own_rows * (self.columns // self.own_columns)
        return shares * (self.unit.lanes if self.unit else self.slices)

    @property
    def skew(self) -> int:
        return max(128 // self.depth, 4)

    def staged_runs(self, lines: int) -> int:
        """The runs of 16 bytes that hold a step of one 16-bit factor, whichever way it lies."""
        return lines * self.depth // 8 + max(lines, self.depth)

    @property
    def shared_bytes(self) -> int:
        if self.unit:
            stage = 16 * (self.staged_runs(self.rows) + self.staged_runs(self.columns))
            layer = self.rows // self.own_rows * self.unit.rows * (4 * self.columns + 32)
        else:
            stage = self.depth * (4 * (self.rows + self.columns) + self.skew)
            layer = 16 * self.threads * self.own_columns
        return max(self.stages * stage, layer)

    def on(self, unit: MatrixUnit) -> "Tiling":
        """The same number of matrices, where they are not 16 by 16."""
        rows, own_rows = (each * unit.rows // 16 for each in (self.rows, self.own_rows))
        columns, own_columns = (each * unit.columns // 16 for each in (self.columns, self.own_columns))
        return self._replace(rows=rows, columns=columns, own_rows=own_rows, own_columns=own_columns, unit=unit)

    def fits(self, target: Target) -> bool:
        return self.threads <= target.threads and self.shared_bytes <= target.shared_bytes

    def tiles(self, counts: Counts) -> int:
        return counts.batch * ceil_div(counts.rows, self.rows) * ceil_div(counts.columns, self.columns)


FULL_PRECISION = [
    Tiling(128, 128, 32, 8, 8, stages=1),
    Tiling(64, 64, 32, 8, 4, slices=2, stages=1, speed=0.88),
    Tiling(32, 32, 32, 4, 4, slices=4, speed=0.72),
    Tiling(8, 128, 16, 4, 4, slices=2, stages=1, speed=0.4),
    Tiling(32, 32, 32, 4, 4, stages=1, speed=0.4),
]
ON_MATRICES = [
    Tiling(128, 128, 64, 64, 64, stages=1, speed=7),
    Tiling(64, 64, 64, 32, 32, stages=1, speed=4),
    Tiling(32, 32, 32, 16, 16, stages=1, speed=2),
]


class Choice(NamedTuple):
    tiling: Tiling
    span: int
    """The part of the depth that one group sums."""


def _splits(tiling: Tiling, counts: Counts, target: Target) -> Iterator[int]:
    steps, tiles = ceil_div(counts.depth, tiling.depth), tiling.tiles(counts)
    for parts in range(1, max(min(steps // 2, 2 * target.units // tiles, _MOST_PARTS), 1) + 1):
        yield ceil_div(steps, parts) * tiling.depth


def _cost(choice: Choice, counts: Counts, target: Target) -> float:
    (tiling, span), parts = choice, ceil_div(counts.depth, choice.span)
    groups, size = tiling.tiles(counts) * parts, tiling.rows * tiling.columns
    summing = ceil_div(groups, target.units) * size * (span / tiling.speed + 16 * tiling.slices)
    return summing + (_JOIN_COST + _PARTIAL_COST * groups * size / target.units if parts > 1 else 0)


def choose(tilings: Sequence[Tiling], counts: Counts, target: Target) -> Choice:
    """Large tiles read the least, but few of them leave multiprocessors idle."""
    choices = (Choice(tiling, span) for tiling in tilings for span in _splits(tiling, counts, target))
    return min(choices, key=lambda choice: _cost(choice, counts, target))

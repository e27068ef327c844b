"""Hardware that multiplies small matrices of 16-bit floats, and adds them up in f32."""

from pathlib import Path
from typing import NamedTuple

from crosstie.backends.dtypes import DType, bf16, f16
from crosstie.backends.generator.dialects import FOLDER


class MatrixUnit(NamedTuple):
    """A subgroup of `lanes` threads multiplies `rows` by `depth` elements with `depth` by `columns`."""

    rows: int
    columns: int
    depth: int
    lanes: int
    dtypes: tuple[DType, ...]
    folder: Path
    """Its `matrices.kernel` spells the instructions."""

    @property
    def square(self) -> bool:
        return self.rows == self.columns == self.depth

    @property
    def spare(self) -> int:
        """The runs of 16 bytes that hold one matrix of sums, with one of padding for each row."""
        return self.rows * (self.columns // 4 + 1)


TENSOR_CORES = MatrixUnit(16, 16, 16, 32, (f16, bf16), FOLDER / "templates")
"""NVIDIA's, through `preludes/ptx.h`."""

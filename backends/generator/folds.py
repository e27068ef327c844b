"""How the macro `fold` of `runs.kernel` sums, or finds the extreme of, values of each compute type."""

from typing import NamedTuple

import numpy as np

from crosstie.backends.dtypes import DType, u32, u64
from crosstie.backends.generator.expressions import literal

_KINDS = {
    "float": {"sum": "FOLD_SUM", "max": "FOLD_MAX_OR_NAN", "min": "FOLD_MIN_OR_NAN"},
    "int": {"sum": "FOLD_INT_SUM", "max": "FOLD_INT_MAX", "min": "FOLD_INT_MIN"},
    "uint": {"sum": "FOLD_INT_SUM", "max": "FOLD_UINT_MAX", "min": "FOLD_UINT_MIN"},
}


class Fold(NamedTuple):
    """Values are folded as their bits, so that one set of collectives serves every type."""

    kind: str
    start: str
    wide: bool
    """Whether the values have 64 bits."""
    to_bits: str
    to_value: str

    @property
    def word(self) -> str:
        return "uwide_t" if self.wide else "uint"

    @property
    def pair(self) -> str:
        """The function that joins two values."""
        return "fold_wide_pair" if self.wide else "fold_pair"


def fold_of(kind: str, dtype: DType) -> Fold:
    """For "sum", "max" or "min" of a compute type."""
    wide = dtype.bits == 64
    word = u64 if wide else u32
    if dtype.floating:
        lowest, highest = -np.inf, np.inf
        to_bits, to_value = ("as_ulong", "as_double") if wide else ("as_uint", "as_float")
    else:
        lowest, highest = np.iinfo(dtype.stored_as).min, np.iinfo(dtype.stored_as).max
        to_bits, to_value = word.name.upper(), dtype.name.upper()
    start = np.array({"sum": 0, "max": lowest, "min": highest}[kind], dtype.stored_as).view(word.stored_as)
    return Fold(_KINDS[dtype.kind][kind], literal(int(start), word), wide, to_bits, to_value)

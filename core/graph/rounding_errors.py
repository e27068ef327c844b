"""What rounding may do to a sum, for ops that state their own tolerance."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ULP = 2.0**-23


def summing_error(terms: int) -> float:
    """Relative to the sum's terms. Rounding errors add like a random walk, in whatever order f32 terms are summed."""
    return ULP * (8 + math.sqrt(terms))


def sum_tolerance(total: NDArray[Any], squares: NDArray[Any], terms: int) -> NDArray[Any] | float:
    """Given each sum and the sum of its terms' squares. Integers are exact."""
    return 2 * summing_error(terms) * (np.sqrt(squares) + abs(total)) if total.dtype.kind == "f" else 0.0

"""Maxima, minima and softmax. OpenVINO's own start from the last finite number, and drop NaNs."""

import math
from collections.abc import Callable

from crosstie.backends.openvino.library import Value, floats, integers, op
from crosstie.backends.openvino.scalars import INFINITY, is_nan

Reduction = Callable[[Value], Value]
_ONLY_START, _ORDINARY, _HOLDS_NAN = range(3)


def along(axis: int, reduce: Callable[..., Value] = op.reduce_max) -> Reduction:
    return lambda x: reduce(x, integers([axis]), True)


def mended(result: Value, x: Value, largest: Reduction, start: float, empty: float) -> Value:
    """`result`, but NaN for a group of x that holds one, and `empty` for one that holds nothing but `start`.

    `largest` gives the largest value of each group.
    """
    numbers = op.select(op.equal(x, floats(start)), floats(_ONLY_START), floats(_ORDINARY))
    kinds = largest(op.select(is_nan(x), floats(_HOLDS_NAN), numbers))
    unusual = op.select(op.equal(kinds, floats(_HOLDS_NAN)), floats(math.nan), floats(empty))
    return op.select(op.equal(kinds, floats(_ORDINARY)), result, unusual)


def softmax(x: Value) -> Value:
    return mended(op.softmax(x, -1), x, along(-1), -INFINITY, 0)

"""Writes into the rows that an array of indices names."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays.arithmetic import add, maximum, minimum, multiply
from crosstie.core.arrays.creation import arange, full
from crosstie.core.arrays.gathers import gather, indices_of_rows
from crosstie.core.arrays.joins import concat
from crosstie.core.arrays.logic import where
from crosstie.core.arrays.reductions import any, summing_type
from crosstie.core.arrays.scans import doublings
from crosstie.core.arrays.sorting import argsort
from crosstie.core.arrays.writes import check_writable, source_for, value_for
from crosstie.core.errors import require
from crosstie.core.graph import Op, expr
from crosstie.core.graph.dtypes import f32
from crosstie.core.graph.primitives import Scatter
from crosstie.core.graph.rounding_errors import sum_tolerance
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import current_trace

Accumulation = Literal["add", "mul", "max", "min"]
_COMBINE = {"add": add, "mul": multiply, "max": maximum, "min": minimum}
_COMPARED_IN_PAIRS = 1024
"""Up to this many ids, comparing each with each is quicker than sorting them."""


def _last_of_each_run(ordered: Tensor) -> Tensor:
    return concat([ordered[:-1] != ordered[1:], full(1, True)])


@dataclass(frozen=True)
class Accumulate(Op):
    """(base[rows, width], i32 ids[n], values[n, width]) -> base, with each row of values combined into row ids[i].

    Base and values are of one compute type. Ids may repeat, and one outside the base is left out.
    """

    name = "accumulate"
    kind: Accumulation

    @property
    def tags(self) -> tuple[str, ...]:
        return (f"function:{self.kind}",)

    def oracle(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        base, ids, values = inputs
        result, inside = base.copy(), (ids >= 0) & (ids < len(base))
        expr.FUNCTIONS[self.kind].at(result, ids[inside], values[inside])  # type: ignore[attr-defined]
        return result

    def tolerance(self, result: NDArray[Any], *inputs: NDArray[Any]) -> NDArray[Any] | float:
        base, ids, values = inputs
        if self.kind == "add":
            return sum_tolerance(result, self.oracle(base * base, ids, values * values), len(ids))
        return sum_tolerance(result, np.zeros(()), len(ids)) if self.kind == "mul" else 0.0

    def decompose(self, *inputs: Tensor) -> Tensor:
        """Sorting brings equal ids together, and a scan leaves each run's total in its last row."""
        base, ids, values = inputs
        combine, order = _COMBINE[self.kind], argsort(ids)
        ids, values = gather(ids, order), gather(values, order)
        for back in doublings(len(ids)):
            same_run = (ids[:-back] == ids[back:])[:, None]
            values = concat([values[:back], where(same_run, combine(values[:-back], values[back:]), values[back:])])
        result = base.copy()
        scatter(result, where(_last_of_each_run(ids), ids, -1), combine(gather(base, ids), values))
        return result


def without_repeats(ids: Tensor) -> Tensor:
    """The ids, with -1 in place of each one that comes again later."""
    flat = ids.reshape(ids.size)
    if ids.size < 2:
        return ids
    if ids.size <= _COMPARED_IN_PAIRS:
        places = arange(ids.size)
        return where(any((flat[:, None] == flat) & (places[:, None] < places), axis=1), -1, flat).reshape(ids.shape)
    order, kept = argsort(flat), full(ids.size, -1)
    ordered = gather(flat, order)
    scatter(kept, order, where(_last_of_each_run(ordered), ordered, -1))
    return kept.reshape(ids.shape)


@eager
def scatter(target: Tensor, ids: Operand, values: Operand, *, accumulate: Accumulation | None = None) -> None:
    """target[ids] = values along the first axis, in place. An id outside the target writes nothing.

    The other ids must differ, unless `accumulate` is "add", "mul", "max" or "min". Then every value is combined into
    its row, in an order that is the same on each run.

    >>> counts = ct.zeros(3, ct.i32)
    >>> ct.scatter(counts, [2, 0, 2], 1, accumulate="add")
    >>> print(counts)
    [1 0 2]
    """
    check_writable(target)
    require(target.ndim > 0, "cannot scatter into a tensor with no axes")
    require(accumulate in (None, *_COMBINE), f"scatter: accumulate is one of {', '.join(_COMBINE)}, not {accumulate!r}")
    ids = indices_of_rows(ids, target)
    converts_on_the_way = isinstance(values, Tensor) and values.dtype.compute is target.dtype.compute is f32
    source = as_tensor(values) if converts_on_the_way else value_for(target, values)
    rows = source_for(target, source, ids.shape + target.shape[1:]).reshape(ids.size, *target.shape[1:])
    ids = source_for(target, ids.reshape(ids.size), (ids.size,))
    if not (ids.size and target.size):
        return
    if accumulate is None:
        current_trace().add(Scatter(), [rows.view, ids.view], [target.view])
        return
    base, rows = (each.astype(summing_type(target.dtype)).reshape(len(each), -1) for each in (target, rows))
    target[...] = emit(Accumulate(accumulate), [base, ids, rows], base.shape, base.dtype).reshape(target.shape)

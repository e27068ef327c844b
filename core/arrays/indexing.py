"""Indexing with arrays, as in numpy: integers gather and scatter, and a mask chooses the cells that a write changes."""

import math
from typing import Any, NamedTuple

import numpy as np

from crosstie.core.arrays import functions as fn
from crosstie.core.arrays.writes import gather, scatter, wrap_indices
from crosstie.core.errors import require
from crosstie.core.graph import views
from crosstie.core.graph.dtypes import boolean
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.tensor import Operand, Tensor


class _Selection(NamedTuple):
    table: Tensor
    """A view with the indexed axes first."""
    indexed: int
    """How many axes are indexed."""
    ids: Tensor
    """Places in those axes, taken as one."""
    place: int
    """Where the axes of the ids stand in the result."""

    def rows(self) -> Tensor:
        return self.table.reshape(math.prod(self.table.shape[: self.indexed]), *self.table.shape[self.indexed :])

    def order(self) -> tuple[range, range]:
        """The axes of the ids among gathered rows, and in the result."""
        return range(self.ids.ndim), range(self.place, self.place + self.ids.ndim)


def is_index_array(key: object) -> bool:
    return isinstance(key, Tensor | list) or (isinstance(key, np.ndarray) and key.ndim > 0)


def with_arrays(key: object) -> tuple[Any, ...]:
    """The parts of an index, if any of them is an array."""
    parts = key if isinstance(key, tuple) else (key,)
    return parts if any(map(is_index_array, parts)) else ()


def _selection(x: Tensor, parts: tuple[Any, ...]) -> _Selection:
    # Beside an array, a plain integer counts as one too.
    chosen = [at for at, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))]
    view = x[tuple(slice(None) if at in chosen else part for at, part in enumerate(parts))]
    dots = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    axes = [at if at < dots else view.ndim - len(parts) + at for at in chosen]
    ids, *others = (wrap_indices(parts[at], view.shape[axis]) for at, axis in zip(chosen, axes, strict=True))
    ids = fn.clip(ids, 0, view.shape[axes[0]] - 1) if others else ids
    for more, axis in zip(others, axes[1:], strict=True):
        ids = ids * view.shape[axis] + fn.clip(more, 0, view.shape[axis] - 1)
    adjacent = chosen[-1] - chosen[0] == len(chosen) - 1
    return _Selection(fn.moveaxis(view, axes, range(len(axes))), len(axes), ids, axes[0] if adjacent else 0)


def _is_mask(part: Any) -> bool:
    return is_index_array(part) and as_tensor(part).dtype is boolean


def read(x: Tensor, parts: tuple[Any, ...]) -> Tensor:
    require(not any(map(_is_mask, parts)), "the shape of x[mask] would depend on the values; choose with ct.where")
    selection = _selection(x, parts)
    return fn.moveaxis(gather(selection.rows(), selection.ids), *selection.order())


def write(x: Tensor, parts: tuple[Any, ...], value: Operand) -> None:
    value = as_tensor(value)
    if any(map(_is_mask, parts)):
        require(len(parts) == 1 and value.size == 1, "a mask must stand alone and be given one value; use ct.where")
        mask = as_tensor(parts[0])
        require(mask.shape == x.shape[: mask.ndim], f"a mask of shape {mask.shape} does not fit shape {x.shape}")
        x[...] = fn.where(mask[(..., *[None] * (x.ndim - mask.ndim))], value.reshape().astype(x.dtype), x)
        return
    selection = _selection(x, parts)
    rows, place = selection.rows(), selection.place
    if place:
        shape = (*rows.shape[1 : place + 1], *selection.ids.shape, *rows.shape[place + 1 :])
        value = fn.moveaxis(Tensor(views.broadcast(value.view, shape)), *selection.order()[::-1])
    scatter(rows, selection.ids, value)
    if rows.view.storage is not x.view.storage:
        selection.table[...] = rows.reshape(selection.table.shape)

"""Indexing as in numpy. Integers and slices give views, integer arrays gather and scatter, and masks choose cells."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays.arithmetic import clip
from crosstie.core.arrays.creation import asarray
from crosstie.core.arrays.gathers import check_reach, checked_indices, from_the_start, gather
from crosstie.core.arrays.logic import where
from crosstie.core.arrays.mapping import is_number
from crosstie.core.arrays.scatters import scatter, without_repeats
from crosstie.core.arrays.shapes import moveaxis
from crosstie.core.arrays.writes import check_writable, source_for, value_for, write
from crosstie.core.errors import BadIndex, require
from crosstie.core.graph import Shape, views
from crosstie.core.graph.dtypes import boolean
from crosstie.core.tracing.constants import constant
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import tracing

Parts = tuple[Any, ...]
_ALL = slice(None)


def _parts_of(key: Any) -> Parts:
    parts = key if isinstance(key, tuple) else (key,)
    return tuple([np.asarray(part) if isinstance(part, list | range | np.bool_) else part for part in parts])


def _is_array(part: Any) -> bool:
    return isinstance(part, Tensor) or (isinstance(part, np.ndarray) and (part.ndim > 0 or part.dtype == bool))


def _is_mask(part: Any) -> bool:
    return _is_array(part) and part.dtype == (boolean if isinstance(part, Tensor) else bool)


def _chooses(part: Any) -> bool:
    """Beside an array, a plain integer counts as one too."""
    return not (part is None or part is ... or isinstance(part, slice))


def _first_axes(x: Tensor, parts: Parts) -> list[int]:
    """For each part, the first axis of x that it indexes. A mask must have the shape of its axes."""
    spans = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    left = x.ndim - sum(spans)
    if left < 0:
        raise BadIndex(f"too many indices for shape {x.shape}")
    axes, axis = [], 0
    for part, span in zip(parts, spans, strict=True):
        if _is_mask(part) and part.shape != x.shape[axis : axis + span]:
            raise BadIndex(f"a mask of shape {part.shape} does not fit shape {x.shape} at axis {axis}")
        axes.append(axis)
        axis += left if part is ... else span
    return axes


def _with_integers(x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
    """The same index with integer arrays for masks, and with everything checked whose values can be known."""
    integers: list[Any] = []
    new_axes = []
    for part, axis in zip(parts, _first_axes(x, parts), strict=True):
        if _is_mask(part):
            require(
                not (isinstance(part, Tensor) and tracing()),
                "in ct.jit the shape of x[mask] would depend on the values; use ct.where, or write one value",
            )
            integers += [ids.astype(np.int32) for ids in np.nonzero(np.atleast_1d(np.asarray(part)))]
            new_axes += [] if part.ndim else [axis]
        else:
            integers.append(checked_indices(part, x.shape[axis]) if _chooses(part) else part)
    for axis in reversed(new_axes):
        x = x[(*[_ALL] * axis, None)]
    return x, tuple(integers)


class _Selection(NamedTuple):
    table: Tensor
    """A view with the indexed axes first."""
    indices: list[Tensor]
    """One array for each of those axes."""
    place: int
    """Where the axes of the indices stand in the result."""

    def rows(self) -> Tensor:
        indexed = len(self.indices)
        return self.table.reshape(math.prod(self.table.shape[:indexed]), *self.table.shape[indexed:])

    def ids(self, clamped: bool) -> Tensor:
        """Places among the rows. An index out of range is clamped, or else gives no place."""
        if len(self.indices) == 1:
            return self.indices[0]
        check_reach(math.prod(self.table.shape[: len(self.indices)]))
        ids, inside = constant(0), constant(True)
        for each, length in zip(self.indices, self.table.shape, strict=False):
            ids = ids * length + clip(each, 0, length - 1)
            inside = inside if clamped else inside & (each >= 0) & (each < length)
        return ids if clamped else where(inside, ids, -1)


def _selection(x: Tensor, parts: Parts) -> _Selection:
    chosen = [at for at, part in enumerate(parts) if _chooses(part)]
    view = x[tuple(_ALL if at in chosen else part for at, part in enumerate(parts))]
    dots = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    axes = [at if at < dots else view.ndim - len(parts) + at for at in chosen]
    indices = [from_the_start(parts[at], view.shape[axis]) for at, axis in zip(chosen, axes, strict=True)]
    adjacent = chosen[-1] - chosen[0] == len(chosen) - 1
    return _Selection(moveaxis(view, axes, range(len(axes))), indices, axes[0] if adjacent else 0)


@eager
def _gathered(x: Tensor, parts: Parts) -> Tensor:
    selection = _selection(x, parts)
    ids, place = selection.ids(clamped=True), selection.place
    return moveaxis(gather(selection.rows(), ids), range(ids.ndim), range(place, place + ids.ndim))


def get_item(x: Tensor, key: Any) -> Tensor:
    parts = _parts_of(key)
    if any(map(_is_array, parts)):
        return _gathered(*_with_integers(x, parts))
    return Tensor(views.indexed(x.view, parts))


@eager
def _scattered(x: Tensor, parts: Parts, value: Operand, may_repeat: bool) -> None:
    check_writable(x)
    selection = _selection(x, parts)
    rows, ids, place = selection.rows(), selection.ids(clamped=False), selection.place
    source = source_for(x, value_for(x, value), (*rows.shape[1 : place + 1], *ids.shape, *rows.shape[place + 1 :]))
    source = moveaxis(source, range(place, place + ids.ndim), range(ids.ndim))
    scatter(rows, without_repeats(ids) if may_repeat else ids, source)
    if rows.view.storage is not x.view.storage:
        selection.table[...] = rows.reshape(selection.table.shape)


def _may_repeat(parts: Parts) -> bool:
    arrays = [part for part in parts if _chooses(part)]
    if any(isinstance(part, Tensor) for part in arrays):
        return True
    views.common_shape(*(each.shape for each in arrays))
    cells = np.ravel_multi_index(arrays, [each.max(initial=0) + 1 for each in arrays])
    return bool(np.unique(cells).size < cells.size)


@eager
def _written(target: Tensor, value: Operand, mask: Operand | None = None) -> None:
    if mask is None:
        write(target, value)
    else:
        write(target, where(mask, source_for(target, value_for(target, value), target.shape), target))


def _under_mask(x: Tensor, parts: Parts, value_shape: Shape) -> tuple[Tensor, Tensor | NDArray[Any]] | None:
    """A view and a mask that broadcasts to it, if the write gives every chosen cell the same value."""
    arrays = [at for at, part in enumerate(parts) if _is_array(part)]
    if len(arrays) > 1 or not _is_mask(mask := parts[arrays[0]]):
        return None
    before, after = parts[: arrays[0]], parts[arrays[0] + 1 :]
    axis = _first_axes(x, parts)[arrays[0]] + sum(part is None for part in before) - sum(map(_chooses, before))
    view = x[(*before, *[_ALL] * mask.ndim, *after)]
    later = view.ndim - axis - mask.ndim
    in_order = not any(map(_chooses, before + after))
    if math.prod(value_shape) == 1 or (in_order and len(value_shape) <= later):
        return view, mask[(..., *[None] * later)]
    return None


def set_item(x: Tensor, key: Any, value: Operand) -> None:
    parts = _parts_of(key)
    if not tracing():
        require(x.device is not None, "only an array on a device can be written outside ct.jit")
        value = value if isinstance(value, Tensor) or is_number(value) else asarray(value, x.dtype, x.device)
    shape = () if is_number(value) else np.shape(value)
    if not any(map(_is_array, parts)):
        target = Tensor(views.indexed(x.view, parts))
        # `x[key] += y` ends by assigning a view to itself.
        if not (isinstance(value, Tensor) and value.view == target.view):
            _written(target, value)
    elif masked := _under_mask(x, parts, shape):
        _written(masked[0], value, masked[1])
    else:
        x, parts = _with_integers(x, parts)
        _scattered(x, parts, value, _may_repeat(parts))

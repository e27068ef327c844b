"""Views of views: indexing, broadcasting and moving axes. Nothing here moves data."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstie.core.errors import BadIndex, TraceError, require
from crosstie.core.graph import Shape, View

Axes = int | Sequence[int] | None
_INTEGERS = (int, np.integer)


def axis_of(axis: int, rank: int) -> int:
    if not isinstance(axis, _INTEGERS):
        raise TraceError(f"an axis is an integer, not {axis!r}")
    if not -rank <= axis < rank:
        raise BadIndex(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def axes_of(axes: Axes, rank: int) -> list[int]:
    """None means all of them."""
    asked = range(rank) if axes is None else axes if isinstance(axes, Sequence) else (axes,)
    found = [axis_of(axis, rank) for axis in asked]
    if len(set(found)) < len(found):
        raise TraceError(f"axis {axes} repeats")
    return found


def length_of(length: Any) -> int:
    try:
        return operator.index(length)
    except TypeError:
        raise TraceError(f"a shape holds integers, not {length!r}") from None


def shape_of(shape: int | Sequence[int]) -> Shape:
    lengths = tuple(map(length_of, shape if isinstance(shape, Sequence) else (shape,)))
    require(min(lengths, default=0) >= 0, f"shape {lengths} has a negative length")
    return lengths


def for_each_axis(numbers: int | Sequence[int], count: int, name: str, least: int = 1) -> Shape:
    """One number serves every axis."""
    each = tuple(map(length_of, numbers if isinstance(numbers, Sequence) else [numbers] * count))
    if len(each) != count or min(each, default=least) < least:
        raise TraceError(f"{name} is one integer or {count}, each at least {least}, not {numbers}")
    return each


def fitted_shape(view: View, lengths: int | Sequence[int]) -> Shape:
    """A shape for the view's elements, with -1 worked out."""
    asked = tuple(map(length_of, lengths if isinstance(lengths, Sequence) else (lengths,)))
    known = math.prod(n for n in asked if n != -1)
    shape = tuple(view.size // known if n == -1 and known else n for n in asked)
    if math.prod(shape) != view.size or min(shape, default=0) < 0 or asked.count(-1) > 1:
        raise TraceError(f"cannot reshape {view.shape} to {asked}")
    if view.dtype.quantised and (not shape or shape[-1] % view.dtype.block):
        raise TraceError(f"rows of {view.dtype} hold whole blocks of {view.dtype.block}, which {shape} does not")
    return shape


def repeats_cells(view: View) -> bool:
    """Whether two of its elements may be one cell of memory."""
    raw = view.raw
    reach = raw.dtype.itemsize
    for stride, length in sorted(zip(map(abs, raw.strides), raw.shape, strict=True)):
        if length > 1 and stride < reach:
            return view.size > 0
        reach += stride * (length - 1)
    return False


def common_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise TraceError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def broadcast(view: View, shape: Shape) -> View:
    if view.shape == shape:
        return view
    added = len(shape) - len(view.shape)
    if added < 0 or any(old not in (1, new) for old, new in zip(view.shape, shape[added:], strict=True)):
        raise TraceError(f"shape {view.shape} does not broadcast to {shape}")
    kept = [s if old == new else 0 for old, new, s in zip(view.shape, shape[added:], view.strides, strict=True)]
    return View(view.storage, view.dtype, shape, (0,) * added + tuple(kept), view.offset)


def permuted(view: View, axes: Sequence[int]) -> View:
    rank = len(view.shape)
    order = [axis_of(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise TraceError(f"{tuple(axes)} is not an order of {rank} axes")
    if view.dtype.quantised and order[-1] != rank - 1:
        raise TraceError(f"{view.dtype} weights cannot be transposed; write x @ w.T as ct.linear(x, w)")
    return view._replace(shape=tuple(view.shape[a] for a in order), strides=tuple(view.strides[a] for a in order))


def indexed(view: View, key: Any) -> View:
    """Basic indexing, as in numpy: integers, slices, None and one ellipsis."""
    parts = list(key) if isinstance(key, tuple) else [key]
    named = sum(part is not None and part is not Ellipsis for part in parts)
    dots = [place for place, part in enumerate(parts) if part is Ellipsis]
    if named > len(view.shape) or len(dots) > 1:
        raise BadIndex(f"too many indices for shape {view.shape}")
    place = dots[0] if dots else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(view.shape) - named)
    if view.dtype.quantised and parts[-1] != slice(None):
        raise TraceError(f"rows of {view.dtype} weights cannot be cut; use ct.dequantize first")
    axes, offset, old = [], view.offset, zip(view.shape, view.strides, strict=True)
    for part in parts:
        if part is None:
            axes.append((1, 0))
            continue
        if isinstance(part, bool):
            raise TraceError(f"cannot index with {part}; choose with ct.where")
        length, stride = next(old)
        try:
            chosen = range(length)[part if isinstance(part, slice) else operator.index(part)]
        except IndexError:
            raise BadIndex(f"index {part} is out of range for an axis of length {length}") from None
        except (TypeError, ValueError):
            raise BadIndex(f"cannot index with {part!r}; use integers, slices of them, or arrays") from None
        if isinstance(chosen, range):
            # A step that is never taken may be too large for a kernel's integers.
            axes.append((len(chosen), stride * chosen.step if len(chosen) > 1 else stride))
            chosen = chosen.start if chosen else 0
        offset += chosen * stride
    return View(view.storage, view.dtype, tuple(n for n, _ in axes), tuple(s for _, s in axes), offset)

"""Operators that read a shape, or give the same elements in another."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import require
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Array, Known, Value, ints

_NO_END = (2**31 - 1, 2**63 - 1)
"""onnxruntime takes a slice that ends at one of these as far as it goes, backward too."""


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape", converts=True)
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", converts=True)
def size(x: Value) -> Known:
    return np.array(x.size, np.int64)


@operator("Reshape")
def reshape(x: Value, shape: Known, *, allowzero: int = 0) -> Value:
    lengths = ints(shape)
    if not allowzero and 0 in lengths:
        require(0 not in lengths[x.ndim :], f"a 0 in {lengths} stands for the length of an axis that the input lacks")
        lengths = [n or x.shape[axis] for axis, n in enumerate(lengths)]
    if 0 in lengths and -1 in lengths:
        # Any length would fit, as in an empty batch. onnxruntime takes the one that the other axes leave.
        rest, left_over = divmod(math.prod(filter(None, x.shape)), math.prod(n for n in lengths if n > 0))
        lengths[lengths.index(-1)] = -1 if left_over else rest
    return x.reshape(lengths)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Value, axes: Known | None = None) -> Value:
    return x.squeeze(None if axes is None or not len(ints(axes)) else tuple(ints(axes)))


@operator("Unsqueeze")
def unsqueeze(x: Array, axes: Known, *, xp: Any) -> Value:
    return xp.expand_dims(x, tuple(ints(axes)))


@operator("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return x.transpose(perm)


@operator("Expand")
def expand(x: Array, shape: Known, *, xp: Any) -> Value:
    wanted = ct.broadcast_shapes(x.shape, ints(shape))
    return (
        xp.broadcast_to(x, wanted)
        if math.prod(wanted) <= values.HOST_ELEMENTS
        else ct.broadcast_to(values.to_tensor(x), wanted)
    )


@operator("Tile")
def tile(x: Array, repeats: Known, *, xp: Any) -> Value:
    return xp.tile(x, ints(repeats))


@operator("Concat")
def concat(*parts: Array, xp: Any, axis: int) -> Value:
    # onnxruntime leaves out an empty part, whatever its other lengths.
    return xp.concat([part for part in parts if part.size] or parts, axis=axis)


def pieces(x: Tensor, lengths: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    require(sum(lengths) == x.shape[axis], f"the lengths {lengths} do not add up to {x.shape[axis]}")
    before = [slice(None)] * (axis % x.ndim)
    return tuple(x[(*before, slice(a, b))] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def equal_lengths(total: int, length: int, count: int) -> list[int]:
    """The last ones may be shorter."""
    return [max(min(length, total - at * length), 0) for at in range(count)]


@operator("Split")
def split(
    x: Value, split: Known | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    total, count = x.shape[axis], num_outputs or outputs
    return pieces(x, equal_lengths(total, -(-total // count), count) if split is None else ints(split), axis)


def slices(
    shape: Sequence[int], starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> tuple[slice, ...]:
    key, count = [slice(None)] * len(shape), len(ints(starts))
    axes_and_steps = range(count) if axes is None else ints(axes), [1] * count if steps is None else ints(steps)
    for start, end, axis, step in zip(ints(starts), ints(ends), *axes_and_steps, strict=True):
        # Going backward from before the start, ONNX begins at the first element, where Python takes none.
        key[axis] = slice(max(start, -shape[axis]), None if end in _NO_END else end, step)
    return tuple(key)


@operator("Slice")
def sliced(x: Value, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None) -> Value:
    return x[slices(x.shape, starts, ends, axes, steps)]


@operator("Pad")
def pad(
    x: Tensor,
    pads: Known,
    value: Tensor | float | None = None,
    axes: Known | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths = [(0, 0)] * x.ndim
    for axis, pair in zip(range(x.ndim) if axes is None else ints(axes), pairs(ints(pads)), strict=True):
        widths[axis] = pair
    if mode != "constant":
        x, widths = ct.pad(x, np.minimum(widths, 0).tolist()), np.maximum(widths, 0).tolist()
    return ct.pad(x, widths, mode, value=0 if value is None else value)


def pairs(pads: Sequence[int]) -> list[tuple[int, int]]:
    """ONNX lists every axis's start, and then every axis's end."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


@operator("Trilu")
def triangle(x: Tensor, k: Known | None = None, *, upper: int = 1) -> Tensor:
    return (ct.triu if upper else ct.tril)(x, 0 if k is None else k.item())


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    ordered = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ordered.reshape(batch, channels * blocksize**2, height, width)

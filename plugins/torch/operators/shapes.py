"""Views, and ops that only move elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.errors import supported
from crosstie.plugins.torch.operators.numbers import converted, with_an_axis
from crosstie.plugins.torch.table import Number, Out, operator

operator("permute")(ct.permute_dims)
operator("tril")(ct.tril)
operator("triu")(ct.triu)


@operator("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh")
def view(x: Tensor, *_: Any, out: Out) -> Tensor:
    return x.reshape(out.shape)


@operator("view.dtype")
def view_as_type(x: Tensor, _: Any, *, out: Out) -> Tensor:
    return ct.bitcast(x, out.dtype)


@operator("expand")
def expand(x: Tensor, _: Any, *, implicit: bool = False, out: Out) -> Tensor:
    return ct.broadcast_to(x, out.shape)


@operator("t")
def t(x: Tensor) -> Tensor:
    return x.T


@operator("transpose")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    return ct.swapaxes(x, first, second) if x.ndim else x


def _along(x: Tensor, dim: int, part: int | slice) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), part)]


@operator("slice")
def sliced(x: Tensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Tensor:
    return _along(x, dim, slice(start, stop, step))


@operator("select")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return _along(x, dim, index)


@operator("diagonal")
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    return ct.diagonal(ct.moveaxis(x, (first, second), (-2, -1)), offset)


@operator("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int, *, out: Out) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    return ct.moveaxis(ct.windows(ct.moveaxis(x, dim, -1), [size], stride=step), -2, dim % x.ndim)


@operator("as_strided")
def as_strided(memory: Tensor, shape: Sequence[int], strides: Sequence[int], start: int) -> Tensor:
    """Unlike other views, it is given all of its buffer, flat."""
    places = np.full(shape, start) + sum(map(np.multiply, np.indices(shape, sparse=True), strides))
    supported(np.all((places >= 0) & (places < memory.size)), "as_strided beyond the tensor")
    return ct.gather(memory, places)


def _replacing(view: Any) -> Any:
    def scatter(x: Tensor, source: Tensor, *where: Any) -> Tensor:
        result = x.copy()
        view(result, *where)[...] = source
        return result

    return scatter


operator("slice_scatter")(_replacing(sliced))
operator("select_scatter")(_replacing(select))
operator("diagonal_scatter")(_replacing(diagonal))


@operator("cat")
def cat(parts: Sequence[Tensor], dim: int = 0, *, out: Out) -> Tensor:
    return ct.concat([each.astype(out.dtype) for each in parts if each.size], dim)


@operator("stack")
def stack(parts: Sequence[Tensor], dim: int = 0, *, out: Out) -> Tensor:
    return ct.stack([each.astype(out.dtype) for each in parts], dim)


@operator("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return ct.flip(with_an_axis(x), dims)


@operator("repeat")
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    return ct.tile(x, counts)


@operator("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    return ct.roll(with_an_axis(x), shifts, dims) if dims else ct.roll(x, shifts[0])


def _widths(x: Tensor, numbers: Sequence[int]) -> list[Any]:
    """PyTorch lists the widths from the last axis to the first."""
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@operator("constant_pad_nd")
def constant_pad(x: Tensor, numbers: Sequence[int], value: Number = 0) -> Tensor:
    return ct.pad(x, _widths(x, numbers), value=converted(value, x.dtype))


def _pad_then_cut(x: Tensor, numbers: Sequence[int], mode: str) -> Tensor:
    padded = ct.pad(x, _widths(x, [max(each, 0) for each in numbers]), mode)
    return ct.pad(padded, _widths(x, [min(each, 0) for each in numbers])) if min(numbers) < 0 else padded


@operator("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Tensor, numbers: Sequence[int]) -> Tensor:
    return _pad_then_cut(x, numbers, "reflect")


@operator("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Tensor, numbers: Sequence[int]) -> Tensor:
    return _pad_then_cut(x, numbers, "edge")

"""Reads and writes at indices that a tensor holds. Our functions clamp such an index, so each one is checked."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.errors import OutOfRange, supported
from crosstie.plugins.torch.operators.numbers import converted, widened, with_an_axis
from crosstie.plugins.torch.table import Check, Out, operator

_ACCUMULATIONS: dict[str, Any] = {"sum": "add", "add": "add", "mean": "add", "amax": "max", "amin": "min"}
_ACCUMULATIONS |= {"prod": "mul", "multiply": "mul"}


def _checked(ids: Tensor, length: int, check: Check, op: str, from_the_end: bool = False) -> Tensor:
    inside = (ids >= (-length if from_the_end else 0)) & (ids < length)
    check(inside, OutOfRange, f"index out of range in {op}: it is out of bounds for a dimension with size {length}")
    return ids.astype(ct.i32)


@operator("embedding")
def embedding(table: Tensor, ids: Tensor, *for_gradients: Any, check: Check) -> Tensor:
    return ct.gather(table, _checked(ids, len(table), check, "embedding"))


@operator("one_hot", when=lambda ids, classes=-1: classes != -1)
def one_hot(ids: Tensor, classes: int, *, check: Check) -> Tensor:
    return _checked(ids, classes, check, "one_hot")[..., None] == ct.arange(classes)


@operator("index_select")
def index_select(x: Tensor, dim: int, ids: Tensor, *, check: Check) -> Tensor:
    x = with_an_axis(x)
    return ct.take(x, _checked(ids, x.shape[dim], check, "index_select"), dim)


@operator("gather")
def gather(x: Tensor, dim: int, ids: Tensor, *, sparse_grad: bool = False, check: Check) -> Tensor:
    x, ids = with_an_axis(x), with_an_axis(ids)
    reached = tuple(slice(None if axis == dim % x.ndim else length) for axis, length in enumerate(ids.shape))
    return ct.take_along_axis(x[reached], _checked(ids, x.shape[dim], check, "gather"), dim)


def _key(x: Tensor, indices: Sequence[Tensor | None], check: Check) -> tuple[Any, ...]:
    key: list[Any] = []
    axis = 0
    for each in indices:
        if each is None:
            key.append(slice(None))
        elif each.dtype in (ct.boolean, ct.u8):
            key.append(each.astype(ct.boolean))
            axis += each.ndim - 1
        else:
            key.append(_checked(each, x.shape[axis], check, "indexing", from_the_end=True))
        axis += 1
    return tuple(key)


def _without_masks(x: Any, indices: Sequence[Any]) -> bool:
    return not any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)


@operator("index.Tensor", "_unsafe_index", when=_without_masks)
def index(x: Tensor, indices: Sequence[Tensor | None], *, check: Check) -> Tensor:
    return x[_key(x, indices, check)]


@operator("index_put", "_unsafe_index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *, check: Check
) -> Tensor:
    result, key = x.copy(), _key(x, indices, check)
    arrays = [(axis, each) for axis, each in enumerate(key) if isinstance(each, Tensor)]
    if not accumulate:
        result[key] = values
    elif len(arrays) == 1 and arrays[0][1].dtype.integer:
        axis, ids = arrays[0]
        values = ct.broadcast_to(values, (*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]))
        rows = ct.moveaxis(values, range(axis, axis + ids.ndim), range(ids.ndim))
        ct.scatter(ct.moveaxis(result, axis, 0), ct.where(ids < 0, ids + x.shape[axis], ids), rows, accumulate="add")
    else:
        ct.scatter(result.reshape(x.size), ct.arange(x.size).reshape(x.shape)[key], values, accumulate="add")
    return result


@operator("scatter", "scatter_reduce")
def scatter(
    x: Tensor,
    dim: int,
    ids: Tensor,
    source: Any,
    reduce: str | None = None,
    *,
    include_self: bool = True,
    check: Check,
) -> Tensor:
    if not ids.size:
        return x
    x, ids = with_an_axis(x), with_an_axis(ids)
    step = math.prod(x.shape[dim % x.ndim + 1 :])
    grid = [0 * each if axis == dim % x.ndim else each for axis, each in enumerate(np.indices(ids.shape, sparse=True))]
    places = _checked(ids, x.shape[dim], check, "scatter") * step + np.ravel_multi_index(grid, x.shape)
    values = converted(source, x.dtype)
    if isinstance(values, Tensor):
        values = with_an_axis(values)[tuple(map(slice, ids.shape))]
    flat = widened(x).copy().reshape(x.size)
    if reduce is None:
        flat[places] = values
        return flat
    how = _ACCUMULATIONS[reduce]
    if not include_self:
        flat[places] = {"add": 0, "mul": 1}.get(how, values)
    ct.scatter(flat, places, values, accumulate=how)
    if reduce != "mean":
        return flat
    counts = ct.full(x.size, int(include_self), ct.i32).copy()
    ct.scatter(counts, places, 1, accumulate="add")
    return flat / ct.maximum(counts, 1) if x.dtype.floating else flat // ct.maximum(counts, 1)


@operator("scatter_add")
def scatter_add(x: Tensor, dim: int, ids: Tensor, source: Tensor, *, check: Check) -> Tensor:
    return scatter(x, dim, ids, source, "sum", check=check)


@operator("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, out: Out, check: Check) -> Tensor:
    chosen = ct.broadcast_to(mask, out.shape).reshape(-1)
    counts = ct.cumulative_sum(chosen.astype(ct.i32))
    check(
        counts[-1] <= source.size, RuntimeError, "masked_scatter: the source has fewer elements than the mask chooses"
    )
    return ct.where(chosen, ct.gather(source.reshape(-1), counts - 1), ct.broadcast_to(x, out.shape).reshape(-1))


@operator("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
    *,
    out: Out,
    check: Check,
) -> Tensor:
    """The modes are sum, mean and max. Its other results, which are for gradients, are not computed."""
    supported(ids.ndim == 1, "indices with several axes")
    rows = widened(ct.gather(table, _checked(ids, len(table), check, "embedding_bag")))
    in_order = ct.all(offsets[1:] >= offsets[:-1]) & (offsets[0] == 0) & (offsets[-1] <= len(ids))
    check(in_order, RuntimeError, "embedding_bag: offsets must rise from 0 to at most the number of indices")
    bags = ct.searchsorted(offsets[: out.shape[0]].astype(ct.i32), ct.arange(len(ids)), side="right") - 1
    if include_last_offset:
        bags = ct.where(ct.arange(len(ids)) < offsets[-1], bags, -1)
    if padding >= 0:
        bags = ct.where(ids == padding, -1, bags)
    counts = ct.zeros((out.shape[0], 1), ct.i32)
    ct.scatter(counts, bags, 1, accumulate="add")
    totals = ct.full(out.shape, -math.inf if mode == 2 else 0.0, rows.dtype).copy()
    ct.scatter(
        totals, bags, rows if weights is None else rows * weights[:, None], accumulate="max" if mode == 2 else "add"
    )
    return ct.where(counts > 0, totals / counts if mode == 1 else totals, 0)

"""Normalisations. Their statistics are in f32 or better, which every `stash_type` of a float allows."""

import math
from typing import Literal

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.operators.indexing import checked
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import Value, widened, widened_sum

Stash = Literal[1, 10, 16]


def _as_rows(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))


def _fits_rows(x: Tensor, axis: int, *factors: Tensor | None) -> bool:
    return all(each is None or each.shape == x.shape[axis:] for each in factors)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Value:
    if outputs > 1 or not _fits_rows(x, axis, scale, bias):
        return NotImplemented
    normed = ct.layer_norm(_as_rows(x, axis), scale.ravel(), None if bias is None else bias.ravel(), eps=epsilon)
    return normed.reshape(x.shape).astype(x.dtype)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Stash = 1) -> Tensor:
    return (ct.rms_norm(_as_rows(x, axis), eps=epsilon).reshape(x.shape) * scale).astype(scale.dtype)


@operator("SkipLayerNormalization", domains=[MICROSOFT])
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = widened_sum(x, skip, bias)
    statistics = ct.mean(total, -1, keepdims=True), 1 / ct.sqrt(ct.var(total, -1, keepdims=True) + epsilon)
    return ct.layer_norm(total, gamma, beta, eps=epsilon).astype(x.dtype), *statistics, total.astype(x.dtype)


@operator("SkipSimplifiedLayerNormalization", domains=[MICROSOFT])
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = widened_sum(x, skip, bias)
    inverse = 1 / ct.sqrt(ct.mean(total**2, -1, keepdims=True) + epsilon)
    normed = ct.rms_norm(total, gamma, eps=epsilon)
    return normed.astype(x.dtype), ct.zeros_like(inverse), inverse, total.astype(x.dtype)


@operator("EmbedLayerNormalization", domains=[MICROSOFT])
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    run: Run,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, ...]:
    chosen = (
        (words, ids),
        (positions, ct.arange(ids.shape[1]) if position_ids is None else position_ids),
        (segments, segment_ids),
    )
    total = widened_sum(
        *(table[checked(rows, len(table), run)] for table, rows in chosen if table is not None and rows is not None)
    )
    lengths = ct.zeros(len(ids), ct.i32) if mask is None else ct.count_nonzero(mask, 1)
    return ct.layer_norm(total, gamma, beta, eps=epsilon).astype(words.dtype), lengths, total.astype(words.dtype)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    if not training_mode:
        return ct.batch_norm(x, mean, variance, scale, bias, eps=epsilon).astype(x.dtype)
    axes = (0, *range(2, x.ndim))
    found = ct.mean(x, axes), ct.var(x, axes)
    running = (
        (old * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), found, strict=True)
    )
    return ct.batch_norm(x, *found, scale, bias, eps=epsilon).astype(x.dtype), *running


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return ct.group_norm(x, x.shape[1], scale, bias, eps=epsilon).astype(x.dtype)


@operator("GroupNormalization", since=21)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Tensor:
    return ct.group_norm(x, num_groups, scale, bias, eps=epsilon).astype(x.dtype)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    wide = widened(x)
    length = ct.sum(abs(wide), axis, keepdims=True) if p == 1 else ct.sqrt(ct.sum(wide * wide, axis, keepdims=True))
    return ct.where(length == 0, 0, wide / length).astype(x.dtype)


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = ct.pad(ct.moveaxis(widened(x) ** 2, 1, -1), [*[0] * (x.ndim - 1), ((size - 1) // 2, size // 2)])
    means = ct.moveaxis(ct.mean(ct.windows(squares, [size]), -1), -1, 1)
    return (x / (bias + alpha * means) ** beta).astype(x.dtype)

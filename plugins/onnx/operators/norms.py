"""Normalisations. Their statistics are in f32 or better, which every `stash_type` of a float allows."""

import math
from collections.abc import Sequence
from typing import Literal

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.operators.indexing import checked
from crosstie.plugins.onnx.operators.quantised import dequantise
from crosstie.plugins.onnx.operators.windows import by_channels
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
    rows = _rows([words, positions, segments], ids, position_ids, segment_ids, run)
    total = widened_sum(*rows)
    return (
        ct.layer_norm(total, gamma, beta, eps=epsilon).astype(words.dtype),
        _lengths(ids, mask),
        total.astype(words.dtype),
    )


def _rows(
    tables: Sequence[Tensor | None], ids: Tensor, position_ids: Tensor | None, segment_ids: Tensor | None, run: Run
) -> list[Tensor | None]:
    """Of the tables of words, positions and segments."""
    chosen = zip(
        tables, (ids, ct.arange(ids.shape[1]) if position_ids is None else position_ids, segment_ids), strict=True
    )
    return [None if table is None or rows is None else table[checked(rows, len(table), run)] for table, rows in chosen]


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    return ct.zeros(len(ids), ct.i32) if mask is None else ct.count_nonzero(mask, 1)


@operator("QEmbedLayerNormalization", domains=[MICROSOFT], converts=True)
def quantised_embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *factors: Tensor | None,
    run: Run,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    """`factors` are the scales of the three tables, gamma and beta, and then their zero points."""
    codes = [*_rows([words, positions, segments], ids, None, segment_ids, run), gamma, beta]
    *rows, weight, bias = (
        None if each is None or scale is None else dequantise(each, scale, zero)
        for each, scale, zero in zip(codes, factors[:5], factors[5:], strict=True)
    )
    return ct.layer_norm(widened_sum(*rows), weight, bias, eps=epsilon), _lengths(ids, mask)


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


@operator("GroupNorm", domains=[MICROSOFT])
def activated_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    normed = by_channels(lambda picture: ct.group_norm(picture, groups, gamma, beta, eps=epsilon), x, channels_last)
    return (ct.silu(normed) if activation else normed).astype(x.dtype)


@operator("SkipGroupNorm", domains=[MICROSOFT])
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    total = widened_sum(x, skip[:, None, None] if skip.ndim == 2 else skip, bias)
    normed = activated_group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return normed.astype(x.dtype), total.astype(x.dtype)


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

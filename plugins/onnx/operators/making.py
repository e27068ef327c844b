"""Operators that make new arrays: constant, counted or random."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import require, supported
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, Value, ints


@operator("ConstantOfShape", converts=True)
def constant_of_shape(shape: Known, *, value: Value = None) -> Value:
    value = np.zeros(1, np.float32) if value is None else value
    if isinstance(value, np.ndarray) and math.prod(ints(shape)) <= values.HOST_ELEMENTS:
        return np.full(ints(shape), value.item(), value.dtype)
    return values.as_type(ct.broadcast_to(values.to_tensor(value).reshape(), ints(shape)), values.code_of(value))


@operator("Range")
def counted(start: Known, limit: Known, delta: Known, *, stash_type: Literal[1] = 1) -> Known:
    require(delta.item() != 0, "the step is 0")
    first, last, step = (each.item() for each in (start, limit, delta))
    return np.asarray(
        first
        + np.arange(max(-((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step), 0))
        * step,
        start.dtype,
    )


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Tensor:
    return ct.eye(x.shape[0], x.shape[1], k, values.dtype_for(dtype or values.code_of(x)))


@operator("OneHot")
def one_hot(indices: Tensor, depth: Known, choices: Tensor, *, axis: int = -1) -> Tensor:
    count, places = int(depth.item()), indices.astype(ct.i64)
    hot = ct.where(places < 0, places + count, places)[..., None] == ct.arange(count)
    return ct.moveaxis(ct.where(hot, choices[1], choices[0]), -1, axis)


@operator("RandomNormal")
def random_normal(
    *, run: Run, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return ct.random_normal(run.seed(seed), shape, values.dtype_for(dtype)) * scale + mean


@operator("RandomUniform")
def random_uniform(
    *, run: Run, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return ct.random_uniform(run.seed(seed), shape, values.dtype_for(dtype)) * (high - low) + low


@operator("RandomNormalLike")
def random_normal_like(
    x: Value, *, run: Run, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return random_normal(run=run, shape=x.shape, dtype=dtype or values.code_of(x), mean=mean, scale=scale, seed=seed)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Value, *, run: Run, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return random_uniform(run=run, shape=x.shape, dtype=dtype or values.code_of(x), low=low, high=high, seed=seed)


@operator("Bernoulli")
def bernoulli(chances: Tensor, *, run: Run, dtype: int = 0, seed: float | None = None) -> Tensor:
    drawn = ct.random_uniform(run.seed(seed), chances.shape) < chances
    return drawn.astype(values.dtype_for(dtype) if dtype else chances.dtype)


@operator("Multinomial")
def multinomial(logits: Tensor, *, run: Run, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    noise = -ct.log(-ct.log(ct.random_uniform(run.seed(seed), (len(logits), sample_size, logits.shape[1]))))
    return ct.argmax(logits[:, None] + noise, -1).astype(values.dtype_for(dtype))


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Known | None = None, training_mode: Known | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Outside training it changes nothing, whatever its ratio and seed."""
    supported(not training_mode or (ratio is not None and not ratio), "dropout in training mode")
    return x, ct.broadcast_to(True, x.shape)

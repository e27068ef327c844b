"""Ops that rescale each row: the last axis of an f32 tensor."""

from dataclasses import dataclass

from crosstie.core.arrays import functions as fn
from crosstie.core.errors import require
from crosstie.core.graph import Op
from crosstie.core.graph.dtypes import f32
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


@dataclass(frozen=True)
class RmsNorm(Op):
    """(x[..., n], optional f32 weight[n]) -> x / sqrt(mean(x²) + eps) * weight."""

    name = "rms_norm"
    eps: float

    def decompose(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        normed = x / fn.sqrt(fn.mean(x * x, axis=-1, keepdims=True) + self.eps)
        return normed * inputs[1] if inputs[1:] else normed


@dataclass(frozen=True)
class L2Norm(Op):
    """(x[..., n]) -> x / sqrt(sum(x²) + eps)."""

    name = "l2_norm"
    eps: float

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x / fn.sqrt(fn.sum(x * x, axis=-1, keepdims=True) + self.eps)


@dataclass(frozen=True)
class Softmax(Op):
    """(x[..., n]) -> exp(x) / sum(exp(x)). A row that is all minus infinity gives zeros."""

    name = "softmax"

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        top = fn.max(x, axis=-1, keepdims=True)
        weights = fn.exp(x - fn.where(top == float("-inf"), 0.0, top))
        total = fn.sum(weights, axis=-1, keepdims=True)
        return weights / fn.where(total == 0.0, 1.0, total)


def _rows(x: Operand, op: str) -> Tensor:
    x = as_tensor(x)
    require(x.ndim > 0, f"{op} needs at least one axis")
    return x.astype(f32)


def rms_norm(x: Operand, weight: Operand | None = None, *, eps: float = 1e-6) -> Tensor:
    """Divide the last axis by its root mean square, and multiply by `weight`."""
    x = _rows(x, "rms_norm")
    weights = [] if weight is None else [as_tensor(weight).astype(f32)]
    for each in weights:
        require(each.shape == x.shape[-1:], f"rms_norm: a weight of shape {each.shape} does not fit rows of {x.shape}")
    return emit(RmsNorm(float(eps)), [x, *weights], x.shape, f32)


def l2_norm(x: Operand, *, eps: float = 1e-6) -> Tensor:
    """Divide the last axis by sqrt(sum(x²) + eps)."""
    x = _rows(x, "l2_norm")
    return emit(L2Norm(float(eps)), [x], x.shape, f32)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """Softmax along an axis. Where every entry is minus infinity, the result is 0."""
    rows = fn.moveaxis(_rows(x, "softmax"), axis, -1)
    return fn.moveaxis(emit(Softmax(), [rows], rows.shape, f32), -1, axis)

"""Conversions between types, as PyTorch makes them."""

import math
from typing import Any

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.errors import supported


def converted(value: Any, dtype: ct.DType) -> Any:
    """An array in the type, or a Python number that it can hold. An integer that is too large wraps round."""
    if isinstance(value, Tensor):
        return value.astype(dtype)
    if not dtype.integer:
        return float(value) if dtype.floating else bool(value)
    supported(math.isfinite(value), f"{value} as {dtype}")
    lowest = -(2 ** (dtype.bits - 1)) if dtype.kind == "int" else 0
    return (int(value) - lowest) % 2**dtype.bits + lowest


def widened(x: Tensor) -> Tensor:
    """PyTorch computes on narrow floats in f32, and rounds once."""
    return x.astype(ct.f32) if x.dtype in (ct.f16, ct.bf16) else x


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a tensor with no axes be used along axis 0 or -1."""
    return x if x.ndim else x[None]

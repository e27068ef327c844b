"""New tensors and copies. Their keywords name a type, a device and strides, which the recording has settled."""

from typing import Any

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.operators.numbers import converted
from crosstie.plugins.torch.table import Number, Out, operator


def _filled(value: Any, out: Out) -> Tensor:
    value = converted(value, out.dtype)
    return ct.broadcast_to(value, out.shape) if isinstance(value, Tensor) else ct.full(out.shape, value, out.dtype)


@operator("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
@operator("zeros", "zeros_like", "new_zeros", "zero")
def zeros(*_: Any, out: Out, **settled: Any) -> Tensor:
    return _filled(0, out)


@operator("ones", "ones_like", "new_ones")
def ones(*_: Any, out: Out, **settled: Any) -> Tensor:
    return _filled(1, out)


@operator("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(*args: Any, out: Out, **settled: Any) -> Tensor:
    return _filled(args[-1], out)


@operator("copy", "copy_.default")
def copy(target: Tensor, source: Any, non_blocking: bool = False, *, out: Out) -> Tensor:
    return _filled(source, out)


@operator("clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type")
def same_values(x: Any, *_: Any, out: Out, **settled: Any) -> Tensor:
    return _filled(x, out)


@operator("arange")
def arange(*numbers: Number, out: Out, **settled: Any) -> Tensor:
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    if not out.dtype.floating:
        start, step = int(start), int(step)
    return ct.constant((start + step * np.arange(out.shape[0])).astype(out.dtype.compute.stored_as), out.dtype)


@operator("prims.iota")
def iota(length: int, *, start: int, step: int, out: Out, **settled: Any) -> Tensor:
    return arange(start, start + length * step, step, out=out)


@operator("eye")
def eye(*_: int, out: Out, **settled: Any) -> Tensor:
    return ct.eye(out.shape[0], out.shape[1], dtype=out.dtype)

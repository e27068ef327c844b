"""Keeps f16 in f32 from one operator of arithmetic to the next.

onnxruntime's CPU provider does so, and published f16 models rely on it: T5's activations pass f16's largest number, and
so do the squares in many a norm. Weights, caches and the operands of products stay in f16.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.values import Value, WideHalf

_STATISTICS = dict.fromkeys(
    ["com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"], (1, 2)
)
"""The outputs that are f32 whatever the inputs are."""
_ARITHMETIC = {
    "Abs", "Neg", "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Sum", "Mean", "Max", "Min",
    "Clip", "Where", "Relu", "Tanh", "Sigmoid", "Erf", "Softplus", "Softmax", "LogSoftmax", "Gelu", "gelu", "CumSum",
    "ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMin",
    "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "layer_norm", *_STATISTICS,
}  # fmt: skip
_MOVING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Gather"}
CASTS = ("Cast", "CastLike")
"""They get f16 as it is held, and round it unless they make a float of at least its size."""


def _is_half(value: Value) -> bool:
    if isinstance(value, Tensor):
        return value.dtype is ct.f16 or isinstance(value, WideHalf)
    return isinstance(value, np.ndarray) and value.dtype == np.float16


def _is_float(value: Value) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.floating
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def stays_wide(op: str, inputs: Sequence[Value]) -> bool:
    """Whether the operator takes its f16 as f32, and gives it so."""
    if op in _MOVING:
        return isinstance(inputs[0], WideHalf)
    if op not in _ARITHMETIC:
        return False
    floats = list(filter(_is_float, inputs))
    return all(map(_is_half, floats)) and any(isinstance(each, Tensor) for each in floats)


def widened(value: Value) -> Value:
    if not _is_half(value):
        return value
    return Tensor(value.view).astype(ct.f32) if isinstance(value, Tensor) else value.astype(np.float32)


def rounded(value: Value) -> Value:
    return value.astype(ct.f16) if isinstance(value, WideHalf) else value


def marked(op: str, results: Any) -> Any:
    """The results of an operator that stayed wide, as the f16 that they stand for."""
    if results is NotImplemented:
        return results
    return tuple(
        each if at in _STATISTICS.get(op, ()) else values.as_type(each, TensorProto.FLOAT16)
        for at, each in enumerate(results if isinstance(results, tuple) else (results,))
    )


def product_of(a: Tensor, sums: Tensor) -> Tensor:
    """The sums of a product, in the type of its operand."""
    return values.as_type(sums, TensorProto.FLOAT16) if a.dtype is ct.f16 else sums.astype(a.dtype)

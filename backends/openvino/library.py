"""The one place that imports OpenVINO, and shorthands for building its graphs."""

import os
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosstie import DeviceUnavailable
from crosstie.backends import Shape, system

# Without this, the import itself reports to an analytics service and stores a client id.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
try:
    import openvino as ov
    import openvino.opset15 as op
except ImportError as error:
    raise DeviceUnavailable(f"{error}; run `{system.install_command('openvino')}`") from error

__all__ = ["Value", "floats", "integers", "op", "ov", "reshape", "shape_of", "shared", "spread", "zeros"]

Value: TypeAlias = Any
"""A node of an OpenVINO graph with one output, or an output."""


def integers(values: ArrayLike) -> Value:
    return ov.op.Constant(np.array(values, np.int32, order="C"))


def floats(values: ArrayLike) -> Value:
    return ov.op.Constant(np.array(values, np.float32, order="C"))


def shared(array: NDArray[Any], element: Any, shape: Shape | None = None) -> Any:
    """A tensor on the memory of a contiguous, writable array."""
    return ov.Tensor(array, ov.Shape(list(array.shape if shape is None else shape)), element)


def shape_of(value: Value) -> Shape:
    return tuple(value.shape)


def reshape(value: Value, shape: Shape) -> Value:
    return op.reshape(value, integers(shape), False)


def spread(value: Value, shape: Shape) -> Value:
    """Broadcast to a shape."""
    return value if shape_of(value) == shape else op.broadcast(value, integers(shape))


def zeros(shape: Shape, element: Any) -> Value:
    return spread(op.convert(integers(0), element), shape)

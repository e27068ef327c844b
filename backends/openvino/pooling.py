"""The one `MapReduce` that OpenVINO has an op for: the largest value of each window of an image."""

import math
from typing import NamedTuple

from crosstie.backends import Node, View, ops
from crosstie.backends.dtypes import f32
from crosstie.backends.expr import arg, total
from crosstie.backends.openvino.extremes import mended
from crosstie.backends.openvino.library import Value, op, reshape
from crosstie.backends.openvino.memory import Memory
from crosstie.backends.openvino.scalars import INFINITY
from crosstie.backends.openvino.views import in_shape

_LARGEST = ops.MapReduce(2, ("max",), (arg(0),), (total(),))


class Windows(NamedTuple):
    images: View
    size: list[int]
    stride: list[int]
    dilation: list[int]


def windows_of(node: Node) -> Windows | None:
    """None unless the node is that, on a view [..., rows, columns, window rows, window columns]."""
    x, y = node.inputs[0], node.outputs[0]
    if node.op != _LARGEST or x.dtype is not f32 or y.dtype is not f32 or len(x.shape) < 4:
        return None
    if y.shape != x.shape[:-2] or min(x.strides[-4:]) <= 0:
        return None
    (rows, columns, height, width), (down, across, row_gap, column_gap) = x.shape[-4:], x.element_strides[-4:]
    pitch = math.gcd(down, row_gap)
    seen = (
        ((rows - 1) * down + (height - 1) * row_gap) // pitch + 1,
        (columns - 1) * across + (width - 1) * column_gap + 1,
    )
    images = x._replace(shape=x.shape[:-4] + seen, strides=(*x.strides[:-4], pitch * f32.itemsize, f32.itemsize))
    found = Windows(images, [height, width], [down // pitch, across], [row_gap // pitch, column_gap])
    return found if seen[1] <= pitch else None


def max_pool(node: Node, spec: ops.MapReduce, memory: Memory) -> None:
    windows = windows_of(node)
    assert windows is not None
    shape = windows.images.shape
    x = in_shape(memory.load(windows.images), (1, math.prod(shape[:-2]), *shape[-2:]))

    def pooled(values: Value) -> Value:
        return op.max_pool(values, windows.stride, windows.dilation, [0, 0], [0, 0], windows.size).output(0)

    memory.put(node.outputs[0], reshape(mended(pooled(x), x, pooled, -INFINITY, -INFINITY), node.outputs[0].shape))

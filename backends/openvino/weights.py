"""Weights in the compressed form that OpenVINO's matrix products decode as they go: (code - zero) * scale."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.backends import FORMATS, Buffer, Constant, Format, View, system
from crosstie.backends.dtypes import DType, f16, f32
from crosstie.backends.openvino.library import Value, floats, integers, op, ov, reshape, shape_of, shared
from crosstie.backends.openvino.memory import ELEMENTS, Memory
from crosstie.backends.openvino.scalars import INFINITY, is_nan

COMPRESSED, BY_CHANNEL = "openvino-compressed", "openvino-by-channel"
ACTIVATION_GROUP = 32
"""Against quantised weights, activations are rounded to 8 bits in groups of this many."""
MAX_STACKED_BYTES = 2**22
MIN_WEIGHTS_FOR_TWO_BYTES = 2**19
"""A smaller product gains less than the splitting of its row costs."""
_WEIGHTS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Coding:
    """How a format's levels are held: as 4- or 8-bit codes, less `zero`."""

    format: Format
    group: int
    by_channel: bool
    """The weights are rounded again, to signed bytes with one scale for each row and no zero, as NPUs take them."""

    @staticmethod
    def of(dtype: DType, columns: int, layout: str) -> "Coding":
        by_channel = layout == BY_CHANNEL
        return Coding(FORMATS[dtype], max(columns, 1) if by_channel else FORMATS[dtype].group, by_channel)

    @property
    def nibbles(self) -> bool:
        return self.format.bits <= 4 and self.format.table is None and not self.by_channel

    @property
    def element(self) -> Any:
        return ov.Type.i8 if self.by_channel else ov.Type.u4 if self.nibbles else ov.Type.u8

    @property
    def shift(self) -> int:
        """Formats with a minimum count up from 0. Centring them keeps rounded activations from gaining a bias."""
        return 0 if self.format.minimum is None else 2 ** (self.format.bits - 1)

    @property
    def zero(self) -> int:
        return 0 if self.by_channel else 8 if self.nibbles else 128

    def planes(self, rows: int, columns: int) -> list[tuple[tuple[int, int], type]]:
        """The shape and type of the scales, of the offsets that are added to each group, and of the codes."""
        groups = columns // self.group
        offsets = 0 if self.format.minimum is None or self.by_channel else groups
        codes = columns // 2 if self.nibbles else columns
        return [((rows, groups), np.float32), ((rows, offsets), np.float32), ((rows, codes), np.uint8)]


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def compressed_bytes(constant: Constant, layout: str) -> int:
    planes = Coding.of(constant.dtype, constant.shape[-1], layout).planes(*_matrix_shape(constant.shape))
    return sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in planes)


def _planes(buffer: Buffer, coding: Coding, shape: tuple[int, ...]) -> list[NDArray[Any]]:
    assert buffer.host is not None
    planes: list[NDArray[Any]] = []
    start = 0
    for plane, kind in coding.planes(*_matrix_shape(shape)):
        end = start + math.prod(plane) * np.dtype(kind).itemsize
        planes.append(buffer.host[start:end].view(kind).reshape(plane))
        start = end
    return planes


def compress(constant: Constant, layout: str, buffer: Buffer) -> None:
    format, coding = FORMATS[constant.dtype], Coding.of(constant.dtype, constant.shape[-1], layout)
    scales, offsets, codes = _planes(buffer, coding, constant.shape)
    if not codes.size:
        return
    raw = constant.bytes().reshape(len(codes), -1)
    step = max(_WEIGHTS_AT_ONCE // constant.shape[-1], 1)
    for start in range(0, len(raw), step):
        rows = slice(start, start + step)
        if coding.by_channel:
            values = format.read(format.weight, raw[rows])
            scales[rows] = abs(values).max(1, keepdims=True) / 127
            codes[rows] = np.rint(values / np.where(scales[rows], scales[rows], 1)).astype(np.int8).view(np.uint8)
            continue
        levels = (format.read(format.level, raw[rows]) + (coding.zero - coding.shift)).astype(np.uint8)
        codes[rows] = levels[:, ::2] | levels[:, 1::2] << 4 if coding.nibbles else levels
        scales[rows] = format.read(format.scale, raw[rows], format.group)
        if format.minimum is not None:
            offsets[rows] = scales[rows] * coding.shift - format.read(format.minimum, raw[rows], format.group)


def _constant(array: NDArray[Any], element: Any, shape: tuple[int, ...] | None = None) -> Value:
    return ov.op.Constant(shared(array, element, shape), shared_memory=True)


def _in_f16(x: Value, weights: Value) -> Value:
    """x @ weights.T as a GPU or an NPU does it fast."""
    return op.convert(op.matmul(op.convert(x, ov.Type.f16), weights, False, True), ov.Type.f32)


@functools.cache
def _rounds_activations() -> bool:
    return bool(system.processor_features() & {"avx_vnni", "avx512_vnni"})


def _times_two_bytes(x: Value, weights: Value) -> Value:
    """One row @ weights.T, with 16 bits for each activation.

    OpenVINO rounds activations to 8 bits, and takes no longer over two rows than over one. So the first row is
    x rounded in that way, and the second is the error of that.
    """
    groups = reshape(x, (1, -1, ACTIVATION_GROUP))
    peak = op.reduce_max(op.abs(groups), integers([2]), True)
    step = op.multiply(op.maximum(peak, floats(2.0**-100)), floats(1 / 127))
    rounded = op.multiply(op.round(op.divide(groups, step), "half_to_even"), step)
    rows = op.subtract(rounded, op.multiply(groups, floats([[[0]], [[1]]])))
    # Rounding makes a number of a NaN, but an infinity in both rows makes a NaN of their products' difference.
    rows = reshape(op.select(is_nan(rows), floats(INFINITY), rows), (2, -1))
    return op.subtract(*op.split(op.matmul(rows, weights, False, True), integers(0), 2).outputs())


def _times(
    x: Value, coding: Coding, on_processor: bool, scales: NDArray[Any], offsets: NDArray[Any], codes: NDArray[Any]
) -> Value:
    kind, groups = ov.Type.f32 if on_processor else ov.Type.f16, scales.shape[1]
    shape = codes.shape if coding.by_channel else (*scales.shape, coding.group)
    levels = op.convert(_constant(codes, coding.element, shape), kind)
    # OpenVINO rounds activations only if the zero point is an integer. One row against 8-bit codes keeps more bits.
    is_precise = on_processor and not coding.nibbles and shape_of(x)[0] == 1
    is_large = codes.size >= MIN_WEIGHTS_FOR_TWO_BYTES
    in_two_bytes = is_precise and is_large and coding.group == ACTIVATION_GROUP and _rounds_activations()
    may_round = in_two_bytes or not is_precise
    if coding.zero:
        zero = ov.op.Constant(ov.Type.u8 if may_round else ov.Type.f32, ov.Shape([]), [coding.zero])
        levels = op.subtract(levels, op.convert(zero, kind) if may_round else zero)
    factors = scales.reshape(*shape[:-1], 1)
    weights = op.multiply(levels, _constant(factors, kind) if on_processor else ov.op.Constant(factors.astype("f2")))
    weights = weights if coding.by_channel else reshape(weights, (len(scales), groups * coding.group))
    if in_two_bytes:
        product = _times_two_bytes(x, weights)
    else:
        product = op.matmul(x, weights, False, True) if on_processor else _in_f16(x, weights)
    if not offsets.size:
        # Rounding makes a number of a NaN.
        return product if is_precise else op.add(product, op.reduce_sum(op.multiply(x, floats(0)), integers(1), True))
    # A zero point cannot stand for the minimum of a group whose scale is 0, so minimums get a product of their own.
    sums = op.reduce_sum(reshape(x, (-1, groups, coding.group)), integers(2))
    return op.add(product, op.matmul(sums, _constant(offsets, ov.Type.f32), False, True))


class Matrix:
    """A weight of any type, with its leading axes as one."""

    def __init__(self, view: View, memory: Memory) -> None:
        self.view, self.memory = view, memory
        self.shape = _matrix_shape(view.shape)
        if view.dtype.quantised:
            self.coding = Coding.of(view.dtype, view.shape[-1], view.storage.layout)
            buffer = memory.partition.regions[view.storage].buffer
            self.scales, self.offsets, self.codes = _planes(buffer, self.coding, view.shape)

    def _floats(self) -> Value:
        if not self.view.whole_constant:
            return reshape(self.memory.load(self.view), self.shape)
        stored = _constant(self.memory.partition.numpy(self.view), ELEMENTS[self.view.dtype], self.shape)
        return stored if self.view.dtype is f32 else op.convert(stored, ov.Type.f32)

    def times(self, x: Value) -> Value:
        """x[rows, k] @ weight.T."""
        if self.view.dtype is f16 and self.view.whole_constant and not self.memory.on_processor:
            return _in_f16(x, _constant(self.memory.partition.numpy(self.view), ov.Type.f16, self.shape))
        if not self.view.dtype.quantised:
            return op.matmul(x, self._floats(), False, True)
        return _times(x, self.coding, self.memory.on_processor, self.scales, self.offsets, self.codes)

    def rows(self, ids: Value, height: int = 1) -> Value:
        """The f32 [ids, height, k] weights of some runs of `height` rows. No others are decoded."""
        shape = (*shape_of(ids), height, self.shape[1])
        if not self.view.dtype.quantised:
            rows = op.add(reshape(op.multiply(ids, integers(height)), (-1, 1)), integers(np.arange(height)))
            return op.gather(self._floats(), rows, integers(0))

        def chosen(plane: NDArray[Any], element: Any) -> Value:
            runs = self.memory.feed(plane.reshape(self.shape[0] // height, -1), element)
            return reshape(op.gather(runs, ids, integers(0)), (-1, 1))

        codes = op.convert(chosen(self.codes, ov.Type.i8 if self.coding.by_channel else ov.Type.u8), ov.Type.f32)
        if self.coding.nibbles:
            high = op.floor(op.multiply(codes, floats(1 / 16)))
            codes = op.concat([op.subtract(codes, op.multiply(high, floats(16))), high], 1)
        levels = op.subtract(reshape(codes, (-1, self.coding.group)), floats(self.coding.zero))
        weights = op.multiply(levels, chosen(self.scales, ov.Type.f32))
        return reshape(op.add(weights, chosen(self.offsets, ov.Type.f32)) if self.offsets.size else weights, shape)


def products(x: Value, matrices: Sequence[Matrix]) -> list[Value]:
    """x times each. Small matrices of one type are stacked into a copy, as starting a product then costs much of it."""
    first = matrices[0]
    alike = first.view.dtype.quantised and all(each.view.dtype is first.view.dtype for each in matrices)
    small = sum(each.view.nbytes for each in matrices) <= MAX_STACKED_BYTES and shape_of(x)[0] == 1
    if not (matrices[1:] and alike and small):
        return [each.times(x) for each in matrices]
    planes = zip(*((each.scales, each.offsets, each.codes) for each in matrices), strict=True)
    first.memory.constants += map(np.concatenate, planes)
    stacked = _times(x, first.coding, first.memory.on_processor, *first.memory.constants[-3:])
    return list(op.variadic_split(stacked, integers(1), integers([each.shape[0] for each in matrices])).outputs())

"""Each block-quantised format, described once. Kernels, repacking and decompositions all derive from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.graph import dtypes
from crosstie.core.graph.dtypes import DType, f32, i32
from crosstie.core.graph.expr import Expr, apply, arg, byte, cast, const, evaluate

ELEMENT = arg(0, i32)
"""The index of a weight inside its block."""


@dataclass(frozen=True)
class Format:
    """weight = scale * level - minimum, where level is table[code], or code - zero without a table.

    `code` has `bits` bits. `scale` and `minimum` are the same for each run of `group` weights.
    """

    dtype: DType
    bits: int
    group: int
    code: Expr
    scale: Expr
    zero: int = 0
    minimum: Expr | None = None
    table: tuple[int, ...] | None = None

    @cached_property
    def level(self) -> Expr:
        """The signed integer, within int8, that the scale multiplies."""
        if self.table is None:
            return self.code - self.zero if self.zero else self.code
        a, b, c, d = (const(int(word), i32) for word in np.array(self.table, np.int8).view("<i4"))
        word = apply("where", self.code < 8, apply("where", self.code < 4, a, b), apply("where", self.code < 12, c, d))
        return _signed((word >> ((self.code & 3) * 8)) & 255)

    @cached_property
    def weight(self) -> Expr:
        scaled = self.scale * cast(self.level, f32)
        return scaled if self.minimum is None else scaled - self.minimum

    def read(self, part: Expr, raw: NDArray[np.uint8], every: int = 1) -> NDArray[Any]:
        """Evaluate one of the expressions above for every `every`th weight of rows of raw blocks."""
        elements = np.arange(0, self.dtype.block, every, dtype=np.int32)
        blocks = raw.reshape(*raw.shape[:-1], raw.shape[-1] // self.dtype.itemsize, self.dtype.itemsize)
        values = np.broadcast_to(evaluate(part, elements, blocks=blocks), (*blocks.shape[:-1], elements.size))
        return values.reshape(*raw.shape[:-1], blocks.shape[-2] * elements.size)


def _signed(unsigned: Expr) -> Expr:
    return (unsigned ^ 128) - 128


def _half(offset: int) -> Expr:
    return apply("f16_from_bits", byte(offset) | (byte(offset + 1) << 8))


def _field(offset: Expr, position: Expr, width: int) -> Expr:
    """Field number `position`, of `width` bits, in a byte."""
    return (byte(offset) >> (position * width)) & ((1 << width) - 1)


def _times(offset: int, factor: Expr) -> Expr:
    return _half(offset) * cast(factor, f32)


def _formats() -> list[Format]:
    j = ELEMENT
    of_16, of_32, lane = j >> 4, j >> 5, j & 31

    def nibble(start: int) -> Expr:
        return _field((j & 15) + start, of_16, 4)

    def five_bits(start: int) -> Expr:
        return nibble(start + 4) | (_field((j >> 3) + start, j & 7, 1) << 4)

    def k_two_bits(start: int) -> Expr:
        return _field((j >> 7) * 32 + lane + start, of_32 & 3, 2)

    def k_nibble(start: int) -> Expr:
        return _field((j >> 6) * 32 + lane + start, of_32 & 1, 4)

    def k_six_bits(which: int) -> Expr:
        first = byte((of_32 & 3) + (4 + 4 * which))
        rest = (byte((of_32 & 3) + 12) >> (4 * which)) & 15
        return apply("where", of_32 < 4, first & 63, rest | ((first >> 6) << 4))

    k_scale, k_minimum = _times(0, k_six_bits(0)), _times(2, k_six_bits(1))
    q2_scale, q2_minimum = _times(80, byte(of_16) & 15), _times(82, byte(of_16) >> 4)
    q3_code = k_two_bits(32) | (_field(lane, of_32, 1) << 2)
    q3_factor = _field((of_16 & 7) + 96, of_16 >> 3, 4) | (_field((of_16 & 3) + 104, of_16 >> 2, 2) << 4)
    q5_code = k_nibble(48) | (_field(lane + 16, of_32, 1) << 4)
    q6_code = _field((j >> 7) * 64 + (j & 63), (j >> 6) & 1, 4) | (k_two_bits(128) << 4)
    xs_code = _field(of_32 * 16 + (j & 15) + 8, of_16 & 1, 4)
    xs_factor = _field((j >> 6) + 4, of_32 & 1, 4) | (_field((j >> 7) + 2, of_32 & 3, 2) << 4)
    exponent = byte(0)
    half_power = apply("where", exponent < 2, const(1 << 21, i32) << exponent, (exponent - 1) << 23)
    nonlinear = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    doubled_e2m1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
    return [
        Format(dtypes.Q4_0, 4, 32, nibble(2), _half(0), zero=8),
        Format(dtypes.Q4_1, 4, 32, nibble(4), _half(0), minimum=-_half(2)),
        Format(dtypes.Q5_0, 5, 32, five_bits(2), _half(0), zero=16),
        Format(dtypes.Q5_1, 5, 32, five_bits(4), _half(0), minimum=-_half(2)),
        Format(dtypes.Q8_0, 8, 32, byte(j + 2) ^ 128, _half(0), zero=128),
        Format(dtypes.Q2_K, 2, 16, k_two_bits(16), q2_scale, minimum=q2_minimum),
        Format(dtypes.Q3_K, 3, 16, q3_code, _times(108, q3_factor - 32), zero=4),
        Format(dtypes.Q4_K, 4, 32, k_nibble(16), k_scale, minimum=k_minimum),
        Format(dtypes.Q5_K, 5, 32, q5_code, k_scale, minimum=k_minimum),
        Format(dtypes.Q6_K, 6, 16, q6_code, _times(208, _signed(byte(of_16 + 192))), zero=32),
        Format(dtypes.IQ4_NL, 4, 32, nibble(2), _half(0), table=nonlinear),
        Format(dtypes.IQ4_XS, 4, 32, xs_code, _times(0, xs_factor - 32), table=nonlinear),
        Format(dtypes.MXFP4, 4, 32, nibble(1), apply("f32_from_bits", half_power), table=doubled_e2m1),
    ]


FORMATS: Mapping[DType, Format] = {format.dtype: format for format in _formats()}

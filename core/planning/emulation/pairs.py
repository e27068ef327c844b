"""64-bit and unsigned arithmetic on expressions of i32."""

from __future__ import annotations

from dataclasses import dataclass

from crosstie.core.graph.dtypes import f32, i32
from crosstie.core.graph.expr import Expr, apply, cast, const, where

SIGN = 1 << 31
ZERO = const(0, i32)
_UNDERESTIMATE = 1 - 2**-19
"""Keeps a quotient of floats below the true one, whatever their conversions and the division lost."""


def below(a: Expr, b: Expr) -> Expr:
    """a < b, as unsigned words."""
    return (a ^ SIGN) < (b ^ SIGN)


def shifted_down(word: Expr, count: Expr | int) -> Expr:
    """With zeros coming in."""
    if isinstance(count, int):
        return word >> count & (1 << 32 - count) - 1
    return word >> count & ~(const(SIGN, i32) >> count << 1)


def divided_words(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient and remainder of unsigned words. Half of `a` is never negative, so signed division serves."""
    even = where(b < 0, 0, apply("floordiv", shifted_down(a, 1), b) << 1)
    one_more = ~below(a - even * b, b)
    quotient = even + cast(one_more, i32)
    return where(apply("eq", b, 0), 0, quotient), where(apply("eq", b, 0), 0, a - quotient * b)


def word_to_float(word: Expr) -> Expr:
    """An unsigned word as the nearest f32. Both halves are exact, so only their sum is rounded."""
    return cast(shifted_down(word, 16), f32) * 2.0**16 + cast(word & 0xFFFF, f32)


def _word_from_float(x: Expr) -> Expr:
    return cast(where(x < 2.0**31, x, x - 2.0**32), i32)


def _high_product(a: Expr, b: Expr) -> Expr:
    """The upper word of the product of two unsigned words."""
    (a_low, a_high), (b_low, b_high) = ((word & 0xFFFF, shifted_down(word, 16)) for word in (a, b))
    first = a_high * b_low + shifted_down(a_low * b_low, 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + shifted_down(first, 16) + shifted_down(second, 16)


@dataclass(frozen=True)
class Pair:
    """64 bits, which are unsigned unless a method is told otherwise."""

    low: Expr
    high: Expr = ZERO

    @staticmethod
    def from_float(x: Expr) -> Pair:
        """The whole part of a float that is not negative."""
        high = apply("floor", x * 2.0**-32)
        return Pair(_word_from_float(x - high * 2.0**32), _word_from_float(high))

    def to_float(self) -> Expr:
        """The nearest f32. Past 48 bits, the last that is kept also stands for the 16 that are dropped."""
        long = shifted_down(self.high, 16) > 0
        dropped = cast((self.low & 0xFFFF) > 0, i32)
        shorter = Pair(shifted_down(self.low, 16) | self.high << 16 | dropped, shifted_down(self.high, 16))
        kept = shorter.chosen(long, self)
        upper, lower = kept.high << 8 | shifted_down(kept.low, 24), kept.low & 0xFFFFFF
        return (cast(upper, f32) * 2.0**24 + cast(lower, f32)) * where(long, const(2.0**16, f32), 1)

    def chosen(self, condition: Expr, otherwise: Pair) -> Pair:
        return Pair(where(condition, self.low, otherwise.low), where(condition, self.high, otherwise.high))

    def negated_if(self, condition: Expr) -> Pair:
        return (Pair(ZERO) - self).chosen(condition, self)

    def nonzero(self) -> Expr:
        return apply("ne", self.low | self.high, 0)

    def less(self, other: Pair, signed: bool = False) -> Expr:
        by_high = self.high < other.high if signed else below(self.high, other.high)
        return by_high | apply("eq", self.high, other.high) & below(self.low, other.low)

    def __add__(self, other: Pair) -> Pair:
        low = self.low + other.low
        return Pair(low, self.high + other.high + cast(below(low, self.low), i32))

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.low - other.low, self.high - other.high - cast(below(self.low, other.low), i32))

    def __mul__(self, other: Pair) -> Pair:
        crossed = self.low * other.high + self.high * other.low
        return Pair(self.low * other.low, _high_product(self.low, other.low) + crossed)

    def shifted_up(self, count: Expr) -> Pair:
        # Two shifts make one of 32 - count, which may be 32.
        low, spilled = self.low << count, shifted_down(shifted_down(self.low, 1), ~count)
        return Pair(ZERO, low).chosen((count & 32) > 0, Pair(low, self.high << count | spilled))

    def shifted_down(self, count: Expr, signed: bool) -> Pair:
        high, fill = (self.high >> count, self.high >> 31) if signed else (shifted_down(self.high, count), ZERO)
        low = shifted_down(self.low, count) | self.high << 1 << ~count
        return Pair(high, fill).chosen((count & 32) > 0, Pair(low, high))

    def divided(self, divisor: Pair, signed: bool) -> tuple[Pair, Pair]:
        """Python's quotient and remainder, and zeros for a zero divisor."""
        if signed:
            size = divisor.negated_if(divisor.high < 0)
            quotient, rest = self.negated_if(self.high < 0)._long_division(size)
            opposed = (self.high ^ divisor.high) < 0
            rounds_down = opposed & rest.nonzero()
            quotient = (quotient + Pair(cast(rounds_down, i32))).negated_if(opposed)
            rest = (size - rest).chosen(rounds_down, rest).negated_if(divisor.high < 0)
        else:
            quotient, rest = self._long_division(divisor)
        return quotient.chosen(divisor.nonzero(), Pair(ZERO)), rest.chosen(divisor.nonzero(), Pair(ZERO))

    def _long_division(self, divisor: Pair) -> tuple[Pair, Pair]:
        """Each round finds 18 more bits of the quotient in floats. After four, it is short by at most one."""
        scale = _UNDERESTIMATE / apply("max", divisor._roughly(), 1)
        quotient, rest = Pair(ZERO), self
        for _ in range(4):
            digits = Pair.from_float(rest._roughly() * scale)
            quotient, rest = quotient + digits, rest - digits * divisor
        short = ~rest.less(divisor)
        return quotient + Pair(cast(short, i32)), (rest - divisor).chosen(short, rest)

    def _roughly(self) -> Expr:
        return word_to_float(self.high) * 2.0**32 + word_to_float(self.low)

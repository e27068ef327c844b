"""How rows are shared out among groups and threads."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from crosstie.backends import Shape, ceil_div
from crosstie.backends.generator.builder import Builder
from crosstie.backends.generator.dialects import Target

WHOLE_ROW = 8192
"""A longer row is cut into parts."""
SHORT_ROW = 32
"""Where barriers are dear, one thread takes a row up to this length by itself."""
_WORK_PER_CALL = 1 << 14
_MOST_PARTS = 4096


def items_per_group(k: Builder, lanes: int, work: int) -> int:
    """For the macro `each_item`, given the steps that an item takes."""
    return k.threads // lanes if k.target.dialect.grouped else ceil_div(_WORK_PER_CALL, max(work, 1))


def cycles_along(length: int, steps: Iterable[int], to_start: int) -> float:
    """Roughly what an element costs a processor whose innermost loop has this length, and its operands these steps.

    A length counts only as short or long, so that one that varies seldom needs another kernel.
    """
    loads = sum(0.06 if abs(step) <= 1 else 0.7 if abs(step) < 16 else 2 for step in steps)
    return loads + to_start / (64 if length >= 8 else 4 if length > 1 else 0.1)


class Cut(NamedTuple):
    """Rows of `width` elements, each in `parts` of `span`. A part is an item, which `lanes` threads share."""

    leading: Shape
    width: int
    parts: int
    span: int
    lanes: int
    items: int
    batch: int


def cut_rows(shape: Shape, target: Target, whole: int = WHOLE_ROW, most_lanes: int | None = None) -> Cut:
    """Rows up to `whole` stay in one part. It depends only on the width, never on the other rows."""
    k, width = Builder(target), shape[-1]
    span = max(whole // 4, ceil_div(width, _MOST_PARTS)) if width > whole else max(width, 1)
    parts, lanes = max(ceil_div(width, span), 1), min(k.threads, 32) if span <= 256 else k.threads
    lanes = 1 if target.software and span <= SHORT_ROW else min(lanes, most_lanes or lanes)
    return Cut(shape[:-1], width, parts, span, lanes, math.prod(shape[:-1]) * parts, items_per_group(k, lanes, span))

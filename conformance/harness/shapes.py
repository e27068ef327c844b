"""Shapes as the parameters of cases, where they are spelt as in `3x65537`."""

import math
import random
from collections.abc import Iterator

from crosstie.conformance.errors import UsageError
from crosstie.core.graph import Shape


def spelt(*lengths: int) -> str:
    return "x".join(map(str, lengths)) or "scalar"


def shape_of(text: str) -> Shape:
    parts = [] if text == "scalar" else text.split("x")
    if len(parts) > 32 or not all(part.isdecimal() and len(part) < 12 for part in parts):
        raise UsageError(f"a shape is `scalar`, or up to 32 lengths joined as in 3x65537, not {text!r}")
    return tuple(map(int, parts))


def simpler_shapes(text: str) -> Iterator[str]:
    shape = shape_of(text)
    for axis, length in enumerate(shape):
        for others in dict.fromkeys([(), (1,), (max(length // 2, 1),)]):
            if others != (length,):
                yield spelt(*shape[:axis], *others, *shape[axis + 1 :])


def random_length(rng: random.Random, most: int) -> int:
    """Every magnitude is as likely, and half the lengths are next to a power of two or on it."""
    length: int = round(2 ** rng.uniform(0, math.log2(most)))
    if rng.random() < 0.5:
        length = (1 << length.bit_length() - 1) + rng.choice([-1, 0, 1])
    return max(min(length, most), 1)


def random_shape(rng: random.Random, rank: int, most: int) -> Shape:
    """Of at most `most` elements. Where that leaves room, most axes have at least 2, so that the rank is real."""
    lengths: list[int] = []
    for left in reversed(range(rank)):
        room = max(most // (math.prod(lengths) * 2**left), 1)
        lengths.append(max(random_length(rng, room), min(2, room) if rng.random() < 0.9 else 1))
    rng.shuffle(lengths)
    return tuple(lengths)

"""Walks several axes in order, with no division at each step."""

from typing import NamedTuple

from crosstie.backends import Shape
from crosstie.backends.generator.builder import Builder


class Odometer(NamedTuple):
    start: str
    """Statements that set the counters to the first element."""
    offsets: str
    """Statements that define the present element's offsets."""
    advance: str


def odometer(k: Builder, name: str, first: str, lengths: Shape, **strides: Shape) -> Odometer:
    """From element number `first` of a shape. Each keyword names an offset that moves by those strides."""
    counters = [f"{name}{axis}" for axis in range(len(lengths))]
    inner = [(counter, k.number(length)) for counter, length in zip(counters[1:], lengths[1:], strict=True)]
    start, advance = [f"index_t {name}0 = {first};"], f"{name}0++;"
    start += [f"index_t {counter} = {name}0 % {length}; {name}0 /= {length};" for counter, length in reversed(inner)]
    for counter, length in inner:
        advance = f"if (++{counter} == {length}) {{ {counter} = 0; {advance} }}"
    offsets = [
        f"index_t {offset} = {' + '.join(f'{c} * {k.number(step)}' for c, step in zip(counters, steps, strict=True))};"
        for offset, steps in strides.items()
    ]
    return Odometer("\n".join(start), "\n".join(offsets), advance)

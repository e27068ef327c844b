"""What a mutant is, and the conditions under which one may misbehave."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from crosstie.backends import dtypes

OPS = ("map", "copy", "reduce", "matmul", "gather", "scatter", "cumsum", "top_k")
FUNCTIONS = ("add", "mul", "div", "max", "lt", "exp", "log", "sqrt", "tanh", "floor")
LONGEST = 2**20


@dataclass(frozen=True)
class Condition:
    """`hints` tell the maker of witnesses what a program needs in order to meet it."""

    words: str
    holds: Callable = lambda node: True
    hints: dict = field(default_factory=dict)

    def __and__(self, other):
        words = " and ".join(filter(None, (self.words, other.words)))
        return Condition(words, lambda node: self.holds(node) and other.holds(node), self.hints | other.hints)


@dataclass(frozen=True)
class Mutant:
    """`op` is empty for a fault in the device's memory, and `fault` is whatever the subject needs to commit it."""

    subject: str
    op: str
    effect: str
    when: Condition
    fault: object

    def __str__(self):
        return f"{self.subject} {self.op or 'memory'}: {self.effect}" + (
            f", when {self.when.words}" if self.when.words else ""
        )

    def touches(self, node):
        return node.op.name == self.op and self.when.holds(node)


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def limit(rng, most=LONGEST):
    """A third are powers of two, or one less."""
    drawn = int(log_uniform(rng, 8, most))
    return 2 ** drawn.bit_length() // 2 - rng.randrange(2) if rng.random() < 1 / 3 else drawn


def reaching(count):
    """An operand spans more than this many elements. It only spares the cases that a mutant cannot touch."""
    return Condition(
        "", lambda node: any(v.span[1] - v.span[0] > count * v.dtype.itemsize for v in node.views), {"length": count}
    )


def _long_axis(rng, op, most):
    length, axis, side = limit(rng, most), rng.choice([0, -1]), rng.choice(["inputs", "outputs"])

    def holds(node):
        return any(view.shape and view.shape[axis] > length for view in getattr(node, side))

    return Condition(f"the {'last' if axis else 'first'} axis of its {side} passes {length}", holds, {"length": length})


def _many_elements(rng, op, most):
    count = limit(rng, most)
    return Condition(f"it has over {count} elements", lambda n: max(v.size for v in n.views) > count, {"length": count})


def _high_rank(rng, op, most):
    rank = rng.randint(2, 7)
    return Condition(f"its rank passes {rank}", lambda n: max(len(v.shape) for v in n.views) > rank, {"rank": rank + 1})


def _remainder(rng, op, most):
    tile = rng.choice([4, 8, 16, 32, 64])
    rest = rng.randrange(tile)

    def holds(node):
        return any(view.shape and view.shape[-1] > tile and view.shape[-1] % tile == rest for view in node.inputs[:1])

    return Condition(f"a row is {rest} past a multiple of {tile}", holds, {"remainder": (tile, rest)})


def _layout(rng, op, most):
    name, test = rng.choice(
        [
            ("reversed", lambda view: min(view.strides, default=0) < 0),
            ("transposed", lambda view: not view.rows_contiguous),
            ("unaligned", lambda view: view.offset % 16),
        ]
    )
    return Condition(f"an input is {name}", lambda node: any(map(test, node.inputs)), {"layout": name})


def _type(rng, op, most):
    choices = {"reduce": [dtypes.i32], "cumsum": [dtypes.i32], "matmul": [dtypes.f16], "top_k": [dtypes.f32]}
    dtype = rng.choice(choices.get(op, [dtypes.f16, dtypes.i32]))
    return Condition(f"it reads {dtype}", lambda n: any(v.dtype is dtype for v in n.inputs[:1]), {"dtype": dtype})


def function_condition(rng, op):
    if op not in ("map", "reduce"):
        return Condition("")
    name = rng.choice(FUNCTIONS if op == "map" else ["sum", "max", "min"])
    return Condition(f"it computes {name}", lambda node: f"function:{name}" in node.op.tags, {"function": name})


def random_condition(rng, op):
    """One in five joins a size to a rank, remainder, layout or type."""
    sizes, others = [_long_axis, _long_axis, _many_elements], [_high_rank, _remainder, _layout, _type]
    if rng.random() < 0.2:
        return rng.choice(sizes)(rng, op, 2**14) & rng.choice(others)(rng, op, 0)
    return rng.choice(sizes + others)(rng, op, LONGEST)


def value_fault(rng):
    """The name of a way to mishandle values, its limit, and words for it."""
    large, small = log_uniform(rng, 100, 1e12), log_uniform(rng, 1e-12, 1e-3)
    bits = rng.randint(10, 28)
    return rng.choice(
        [
            ("nan", 0.0, "a NaN is read as 0"),
            ("inf", 0.0, "an infinity is read as the largest number"),
            ("large", large, f"numbers are clamped to {large:.3g}"),
            ("small", small, f"numbers below {small:.3g} are read as 0"),
            ("integer", 2.0**bits, f"integers wrap at 2^{bits}"),
        ]
    )

"""Seeded programs of array functions, with views, writes and values that several nodes read."""

import random
from collections.abc import Callable

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid
from crosstie.conformance.harness.shapes import random_length, random_shape
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS
from crosstie.core.graph import Shape
from crosstie.core.graph.dtypes import bf16, f16, f32, i32
from crosstie.core.tracing.tensor import Tensor

_UNARY: list[Callable[[Tensor], Tensor]] = [
    ct.tanh,
    ct.sigmoid,
    lambda x: ct.sqrt(abs(x)),
    lambda x: ct.maximum(x, 0),
    lambda x: x * 0.5 - 1,
    lambda x: ct.tanh(x).astype(f16).astype(f32),
    lambda x: x.astype(bf16).astype(f32),
    lambda x: ((ct.tanh(x) * 1000).astype(i32) % 7).astype(f32),
    ct.softmax,
    ct.rms_norm,
    lambda x: ct.cumulative_sum(x, -1),
]
_BINARY: list[Callable[[Tensor, Tensor], Tensor]] = [
    lambda x, y: x + y,
    lambda x, y: x * ct.tanh(y),
    lambda x, y: x / (abs(y) + 1),
    lambda x, y: ct.where(x < y, x, -y),
]
_REDUCTIONS: list[Callable[..., Tensor]] = [ct.sum, ct.max, ct.min, ct.mean]


class _Program:
    """Every value is f32, and has at least one axis."""

    def __init__(self, bench: Bench, rng: random.Random, most: int) -> None:
        self.bench, self.rng, self.most = bench, rng, most
        self.values = [self.fresh(random_shape(rng, rng.randint(1, 5), most))]

    def fresh(self, shape: Shape) -> Tensor:
        return self.bench.random(shape, f32, self.rng.choice(["dense"] * 7 + LAYOUTS))

    def viewed(self, x: Tensor) -> Tensor:
        axis = self.rng.randrange(x.ndim)
        part = self.rng.choice([slice(None, None, -1), slice(None, None, 2), slice(x.shape[axis] // 3, None)])
        permuted = ct.permute_dims(x, self.rng.sample(range(x.ndim), x.ndim))
        return self.rng.choice([x, x, permuted, x[(*[slice(None)] * axis, part)]])

    def step(self) -> None:
        rng = self.rng
        x = self.viewed(rng.choice(self.values[-3:]))
        axis = rng.randrange(x.ndim)
        match rng.randrange(10):
            case 0 | 1:
                y = rng.choice(_UNARY)(x)
            case 2 | 3:
                alike = [each for each in self.values if each.shape == x.shape]
                other = self.fresh(tuple(rng.choice([1, length, length]) for length in x.shape))
                y = rng.choice(_BINARY)(x, rng.choice([other, *alike]))
            case 4:
                reduced = rng.choice(_REDUCTIONS)(x, axis, keepdims=True)
                y = rng.choice([reduced, x - reduced])
            case 5:
                depth = x.shape[-1]
                y = x @ self.fresh((depth, random_length(rng, max(self.most // max(depth, x.size // depth), 1))))
            case 6:
                y = ct.gather(x, self.bench.indices(self.bench.rng.integers(0, len(x), random_length(rng, len(x)))))
            case 7:
                y = ct.concat([x, self.fresh(x.shape)], axis) if 2 * x.size <= self.most else x.reshape(-1).copy()
            case 8:
                y = x.copy()
                part = self.viewed(y)
                part[...] = self.fresh(part.shape) * 2
            case _:
                y = ct.top_k(x, random_length(rng, min(x.shape[-1], 300)))[0]
        self.values.append(y)


@case("random programs", "Programs", grid(seed=[0, 1], steps=10), grid(seed=list(range(2, 24)), steps=10))
def random_program(bench: Bench, seed: int = 0, steps: int = 1, most: int = 4096) -> list[Tensor]:
    """`most` bounds the elements of a value. With fewer steps, the program is the start of the same one."""
    bench.by_nodes = True
    program = _Program(bench, random.Random(seed), max(most, 1))
    for _ in range(min(steps, 1000)):
        program.step()
    return [each.copy() for each in program.values[-3:]]

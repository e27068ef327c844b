"""Generated cases that take each scalar function over the values that shortcuts get wrong."""

import numpy as np

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import case, grid
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import Array
from crosstie.conformance.judging.hostile import magnitudes
from crosstie.core.graph import expr
from crosstie.core.graph.dtypes import DType, bf16, f16, f32, from_stored, i32
from crosstie.core.tracing.emit import emit_map
from crosstie.core.tracing.tensor import Tensor

_UNARY = ["neg", "abs", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor"]
_SHARED = ["add", "sub", "mul", "max", "min", "lt", "le", "eq", "ne"]
_FLOAT = [*_SHARED, "div", "pow"]
_INTEGER = [*_SHARED, "floordiv", "mod", "and", "or", "xor", "shl", "shr"]
_POWERS = [2**power + step for power in (7, 8, 15, 16, 24, 30) for step in (-1, 0, 1)]
_LANDMARKS: dict[DType, list[float]] = {
    f32: [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 1e-30, 1e-7, 88.0, 89.0, 65504.0, 7e4, 2.0**24, 2.0**31, 1e30, np.inf, np.nan],
    i32: [0, 1, 2, 3, 31, 32, 33, *_POWERS, 2**31 - 1],
}
_LARGEST_ARGUMENTS = {"exp": 100.0, "sin": 1e4, "cos": 1e4}


def _applied(function: str, *operands: Tensor | float) -> Tensor:
    """An operand that is given twice is read once."""
    if function not in (_UNARY if len(operands) == 1 else _FLOAT + _INTEGER):
        raise UsageError(f"there is no function {function!r} of {len(operands)} operands")
    tensors = {each.view: each for each in operands if isinstance(each, Tensor)}
    args = (expr.arg(list(tensors).index(x.view), x.dtype) if isinstance(x, Tensor) else x for x in operands)
    formula = expr.apply(function, *args)
    if function not in (_INTEGER if formula.args[0].dtype is i32 else _UNARY + _FLOAT):
        raise UsageError(f"{function} does not take {formula.args[0].dtype}")
    return emit_map(formula, list(tensors.values()), formula.dtype, next(iter(tensors)).shape)


def _landmarks(bench: Bench, dtype: DType) -> Array:
    if dtype not in _LANDMARKS:
        raise UsageError(f"dtype is f32 or i32, not {dtype}")
    bench.special = True
    values = np.array(_LANDMARKS[dtype])
    return np.concatenate([values, -values, [-(2**31)]])


@case(
    "map",
    "Primitives",
    grid(function=["mul", "div", "max"]),
    grid(function=_FLOAT) + grid(function=_INTEGER, dtype=i32),
)
def every_pair_of_landmarks(bench: Bench, function: str = "add", dtype: DType = f32) -> Tensor:
    values = _landmarks(bench, dtype)
    return _applied(function, *(bench.array(each, dtype) for each in np.meshgrid(values, values)))


@case("map", "Primitives", grid(function=["exp", "log", "sqrt", "floor"]), grid(function=_UNARY + _FLOAT))
def every_magnitude(bench: Bench, function: str = "add") -> Tensor:
    landmarks, largest = _landmarks(bench, f32), _LARGEST_ARGUMENTS.get(function, 1e37)
    x, y = (magnitudes(bench.rng, (4000,), 1e-37, largest) for _ in range(2))
    if function in _UNARY:
        if function in ("sin", "cos"):
            landmarks = landmarks[~np.isfinite(landmarks) | (abs(landmarks) <= largest)]
        return _applied(function, bench.array([*x, *magnitudes(bench.rng, (2000,), 0.01, 100), *landmarks]))
    if function == "pow":
        y = bench.rng.uniform(-1, 1, x.shape) * 30 / np.maximum(abs(np.log10(abs(x))), 0.1)
        y[::2] = np.rint(y[::2])
    else:
        # Half the pairs are of one size, and some of those are neighbours or equal.
        y[::2] = x[::2] * bench.rng.choice([1, -1, 1 + 2.0**-23, 1 - 2.0**-23, 0.3, -7], x[::2].shape)
    return _applied(function, bench.array(x), bench.array(y))


@case("map", "Primitives")
def floor_next_to_whole_numbers(bench: Bench) -> Tensor:
    bench.special = True
    whole = np.array([sign * (2**power + step) for sign in (1, -1) for power in range(26) for step in (0, 0.5, 1)])
    near = [np.nextafter(whole.astype(np.float32), np.float32(end)) for end in (-np.inf, np.inf)]
    return _applied("floor", bench.array([whole, *near]))


@case(
    "map",
    "Primitives",
    grid(function=["mul", "div"], number="0") + grid(function=["sub", "eq"], number="itself"),
    grid(function=_FLOAT, number=["itself", "0", "1", "-1", "2", "0.5", "inf"])
    + grid(function=["max", "lt", "mul"], number="nan")
    + grid(function=["floordiv", "mod", "mul"], dtype=i32, number=["itself", "0", "-1", "2", "7", "-8", "65536"])
    + grid(function=["shl", "shr"], dtype=i32, number=["0", "1", "31", "32"]),
)
def with_a_constant(bench: Bench, function: str = "add", dtype: DType = f32, number: str = "3") -> list[Tensor]:
    """A compiler may simplify these by rules that hold only for finite or positive numbers."""
    x = bench.array(_landmarks(bench, dtype), dtype)
    if number == "itself":
        return [_applied(function, x, x)]
    constant = float(number) if dtype.floating else int(number)
    return [_applied(function, x, constant), _applied(function, constant, x)]


@case("map", "Primitives", grid(dtype=f16, widen=[0, 1]), grid(dtype=bf16, widen=[0, 1]))
def every_half_number(bench: Bench, dtype: DType = f16, widen: int = 0) -> Tensor:
    """Widens each one, or narrows the points half way between them, and the neighbours of those."""
    if dtype not in (f16, bf16):
        raise UsageError(f"dtype is f16 or bf16, not {dtype}")
    bench.special = True
    # Those of bf16 that are subnormal are so in f32 as well, and may be flushed.
    patterns = np.arange(*((0, 0x7C01) if dtype is f16 else (0x80, 0x7F81))).astype(np.uint16)
    numbers = from_stored(patterns.view(dtype.stored_as), dtype).astype(np.float64)
    if widen:
        return bench.array([numbers, -numbers], dtype).astype(f32)
    gaps = np.diff(numbers[:-1])
    halfway = (numbers[:-1] + np.append(gaps, gaps[-1]) / 2).astype(np.float32)
    near = np.array([halfway, *(np.nextafter(halfway, np.float32(end)) for end in (0, np.inf))])
    return bench.array([near, -near]).astype(dtype)


@case("map", "Primitives", grid(source=[f32, i32]))
def cast_of_large_numbers(bench: Bench, source: DType = f32) -> Tensor:
    bench.special = True
    values = magnitudes(bench.rng, (2000,), 0.1, 2**31 - 200)
    return bench.array(values, source).astype(i32 if source.floating else f32)

"""Every scalar function, cast and layout of `Map`."""

import numpy as np

import crosstie as ct
from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import case, grid, one_of, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS, WRITABLE_LAYOUTS
from crosstie.core.arrays.mapping import function_of, record
from crosstie.core.graph import expr
from crosstie.core.graph.dtypes import BASIC_TYPES, DType, bf16, boolean, f16, f32, i32, u8
from crosstie.core.tracing.emit import emit_map
from crosstie.core.tracing.tensor import Tensor

_UNARY = ["neg", "abs", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor"]
_BINARY = ["add", "sub", "mul", "div", "pow", "max", "min", "lt", "le", "eq", "ne"]
_INTEGER = ["neg", "abs", "not", "add", "sub", "mul", "floordiv", "mod", "max", "min", "and", "or", "xor", "shl", "shr"]
_INTEGER += ["lt", "le", "eq", "ne"]
_LOGICAL = ["not", "and", "or", "xor", "eq", "ne"]
_TYPES = list(BASIC_TYPES)


@case(
    "map",
    "Primitives",
    grid(function=[*_UNARY, *_BINARY, "where"], values="wide")
    + grid(function=[*_INTEGER, "where"], dtype=i32, values="edges")
    + grid(function=_LOGICAL, dtype=boolean)
    + grid(function=["exp", "log", "div", "max", "min", "lt", "ne"], values="edges"),
    grid(function=[*_UNARY, *_BINARY, "where"], dtype=[f32, f16, bf16])
    + grid(function=[name for name in _UNARY + _BINARY if name != "pow"], values=["edges", "ties"])
    + grid(function=[*_INTEGER, "where"], dtype=i32, values=["normal", "wide"])
    + grid(function=["add", "sub", "mul", "floordiv", "and", "shl", "shr", "not", "lt", "where"], dtype=u8)
    + grid(function="pow", values="ties"),
)
def function(bench: Bench, function: str = "add", dtype: DType = f32, values: str = "normal", n: int = 200) -> Tensor:
    if function not in expr.FUNCTIONS:
        raise UsageError(f"there is no function {function!r}")
    operands = [bench.random((3, n), dtype, values=values) for _ in range(1 if function in (*_UNARY, "not") else 2)]
    if function in ("log", "log1p", "sqrt", "pow") and values in ("normal", "wide"):
        operands[0] = bench.array(abs(bench.rng.standard_normal((3, n))) * 3 + 0.01, dtype)
        operands[1:] = [bench.random((3, n), dtype) for _ in operands[1:]]
    if function in ("sin", "cos") and values == "edges":
        operands[0] = bench.array(np.resize([0, -0.0, np.pi, -np.pi / 2, 1e-20, 100, -4000.5, np.nan], (3, n)), dtype)
    operands = [bench.random((3, n), boolean), *operands] if function == "where" else operands
    result = boolean if function in expr.COMPARISONS else dtype
    return record(function_of(function), operands, [each.dtype for each in operands], result)


@case(
    "map",
    "Primitives",
    rows_of("source target", (f32, f16), (f32, bf16), (f16, f32), (bf16, f32), (f32, i32), (i32, f32), (u8, i32)),
    [each for each in grid(source=_TYPES, target=_TYPES) if each["source"] is not each["target"]]
    + grid(source=f32, target=[f16, bf16, boolean], values=["edges", "wide"])
    + grid(source=[f16, bf16], target=f32, values=["edges", "wide"])
    + grid(source=i32, target=[f32, boolean], values=["edges", "wide"]),
)
def cast(bench: Bench, source: DType = f32, target: DType = f16, values: str = "normal", n: int = 333) -> Tensor:
    values = "positive" if target is u8 and values == "normal" else values
    return bench.random(
        (2, n), source, values=values, scale=20 if source.floating and not target.floating else 1
    ).astype(target)


@case("map", "Primitives", grid(dtype=[f16, bf16]))
def cast_rounds_ties_to_even(bench: Bench, dtype: DType = f16) -> Tensor:
    bench.special = True
    step = 2.0 ** (-10 if dtype is f16 else -7)
    return bench.array([sign * (1 + step * (k + 0.5)) for k in range(32) for sign in (1, -1)]).astype(dtype)


@case("map", "Primitives", grid(width=[16, 32]))
def from_bits(bench: Bench, width: int = 16) -> Tensor:
    numbers = bench.rng.standard_normal(512) * 10 ** bench.rng.uniform(-7, 3, 512)
    bits = numbers.astype(np.float16).view(np.uint16) if width == 16 else numbers.astype(np.float32).view(np.int32)
    formula = expr.apply("f16_from_bits" if width == 16 else "f32_from_bits", expr.arg(0, i32))
    return emit_map(formula, [bench.indices(bits)], f32, bits.shape)


@case(
    "map",
    "Primitives",
    grid(layout=["dense", *LAYOUTS]) + grid(into=["unaligned", "transposed"]) + rows_of("rows n", (1, 1), (300, 1027)),
    grid(dtype=[f32, f16, bf16, i32, u8], layout=["dense", *LAYOUTS], n=[64, 37])
    + grid(dtype=[f32, f16, u8], into=WRITABLE_LAYOUTS, n=[64, 37])
    + grid(rows=[1, 7], n=[1, 3, 8, 31, 255, 256, 257, 4096, 70001])
    + grid(rows=1100, n=512, layout=["dense", "transposed", "broadcast"]),
)
def map_layout(
    bench: Bench, dtype: DType = f32, layout: str = "dense", into: str = "dense", rows: int = 5, n: int = 64
) -> Tensor:
    return bench.into(bench.random((rows, n), dtype, layout) + bench.random((rows, n), dtype), into)


@case("map", "Primitives", grid(rank=[0, 5]), grid(rank=[1, 2, 3, 4, 6], dtype=[f32, f16]))
def map_rank(bench: Bench, rank: int = 3, dtype: DType = f32) -> Tensor:
    """No two axes can be merged."""
    shape = (3, 2, 5, 2, 3, 4)[:rank]
    sparse = tuple(length if axis % 2 else 1 for axis, length in enumerate(shape))
    return bench.random(shape, dtype, "transposed") * bench.random(sparse, dtype)


@case("map", "Primitives", grid(into="padded"), grid(dtype=_TYPES, into=["dense", "unaligned", "stepped"]))
def fill(bench: Bench, dtype: DType = f32, into: str = "dense", n: int = 21) -> Tensor:
    return bench.into(ct.full((3, n), 1 if dtype is boolean else 7, dtype), into)


@case(
    "map",
    "Primitives",
    grid(name=["silu", "softplus"], values="wide"),
    grid(name=["silu", "sigmoid", "softplus"], dtype=[f32, f16, bf16], values=["normal", "wide"]),
)
def activation(bench: Bench, name: str = "silu", dtype: DType = f32, values: str = "normal") -> Tensor:
    functions = {"silu": ct.silu, "sigmoid": ct.sigmoid, "softplus": ct.softplus}
    return one_of(functions, name)(bench.random((4, 256), dtype, values=values))


@case("map", "Primitives", grid(bounds=["low", "both"]), grid(bounds=["low", "high", "both"], dtype=[f32, f16]))
def bounds_keep_a_computed_nan(bench: Bench, bounds: str = "low", dtype: DType = f32) -> Tensor:
    """A compiler may swap the operands of a maximum that it fuses, or join it with a minimum."""
    low, high = one_of({"low": (0, None), "high": (None, 6), "both": (-1, 1)}, bounds)
    bench.special = True
    return ct.clip(bench.random((3, 200), dtype, values="edges") * 2, low, high)


@case("map", "Primitives", grid(number=["inf", "nan"]), grid(number=["-inf", "-0.0", "1e-30", "3.4e38", "0.1"]))
def map_constant(bench: Bench, number: str = "1.5") -> Tensor:
    bench.special = True
    return ct.where(bench.random((64,), boolean), bench.random((64,)), float(number))

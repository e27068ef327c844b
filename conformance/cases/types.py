"""The element types and scalar functions beyond the basic ones, which a device declares or has emulated."""

import numpy as np

import crosstie as ct
from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import case, grid, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.core.graph import expr
from crosstie.core.graph.dtypes import (
    BASIC_TYPES,
    ELEMENT_TYPES,
    DType,
    boolean,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u16,
    u32,
    u64,
)
from crosstie.core.graph.primitives import CumSum, Matmul, Reduce
from crosstie.core.tracing.emit import emit, emit_map
from crosstie.core.tracing.tensor import Tensor

_OPTIONAL_TYPES = [dtype for dtype in ELEMENT_TYPES if dtype not in BASIC_TYPES]
_WIDE_INTEGERS = [u32, i64, u64]
_FAMILIES = {
    "arithmetic": ("neg", "abs", "add", "sub", "mul"),
    "order": ("max", "min", "lt", "le", "eq", "ne"),
    "bits": ("not", "and", "or", "xor", "shl", "shr"),
    "division": ("floordiv", "mod"),
    "rounded": ("div", "sqrt", "floor"),
}
"""Functions that are tried together, since each case costs a compilation."""
_BINARY = {
    *expr.COMPARISONS,
    *expr.INTEGER_ONLY,
    *["add", "sub", "mul", "div", "pow", "fmod", "max", "min", "and", "or", "xor"],
}
_OPTIONAL_FUNCTIONS = ["erf", "expm1", "atan", "tan", "fmod", "float_bits"]
_LIBRARY = ["exp", "log", "log1p", "sin", "cos", "tanh", "pow"]


def _mapped(formula: expr.Expr, *operands: Tensor, dtype: DType | None = None) -> Tensor:
    return emit_map(formula, operands, dtype or formula.dtype, operands[0].shape)


@case(
    "map",
    "Primitives",
    grid(functions=_OPTIONAL_FUNCTIONS, dtype=f32)
    + rows_of("functions dtype", ("arithmetic", i64), ("order", u64), ("bits", u32), ("arithmetic", f64)),
    grid(functions=["arithmetic", "order", "bits", "division"], dtype=_WIDE_INTEGERS, values=["wide", "edges"])
    + grid(functions="arithmetic", dtype=[i8, i16, u16])
    + grid(functions=["arithmetic", "order", "rounded", *_OPTIONAL_FUNCTIONS], dtype=f64, values=["wide", "edges"])
    + grid(functions=_LIBRARY, dtype=f64)
    + grid(functions=_OPTIONAL_FUNCTIONS, dtype=f32, values=["normal", "edges"]),
)
def typed_function(
    bench: Bench, functions: str = "add", dtype: DType = i64, values: str = "wide", n: int = 200
) -> list[Tensor]:
    operands = [bench.random((3, n), dtype, values=values) for _ in range(2)]
    results = []
    for name in _FAMILIES.get(functions, (functions,)):
        if name not in expr.FUNCTIONS:
            raise UsageError(f"there is no function {name!r}; the families are {', '.join(_FAMILIES)}")
        if name in (expr.INTEGER_ONLY | expr.BITWISE if dtype.floating else expr.FLOAT_ONLY):
            raise UsageError(f"{name} does not take {dtype}")
        count = 2 if name in _BINARY else 1
        formula = expr.apply(name, *(expr.arg(place, dtype) for place in range(count)))
        results.append(_mapped(formula, *operands[:count], dtype=dtype if formula.dtype is dtype.compute else None))
    return results


@case("map", "Primitives", ({},), grid(dtype=f64))
def fmod_is_exact(bench: Bench, dtype: DType = f32) -> Tensor:
    bench.special = True
    a, b = bench.rng.choice([-1, 1], (2, 300)) * 2 ** bench.rng.uniform(-60, 120, (2, 300))
    a[0], b[0] = 1e9, 6.2831855
    return _mapped(
        expr.apply("fmod", expr.arg(0, dtype), expr.arg(1, dtype)), bench.array(a, dtype), bench.array(b, dtype)
    )


@case("map", "Primitives", ({},))
def f64_from_bits(bench: Bench) -> Tensor:
    bits = bench.array(bench.rng.standard_normal(100).view(np.int64), i64)
    return _mapped(expr.apply("f64_from_bits", expr.arg(0, i64)), bits)


@case("map", "Primitives", grid(source=[i8, u16]), grid(source=[i16, i32, *_WIDE_INTEGERS, f32, f64, boolean]))
def typed_cast(bench: Bench, source: DType = i64, n: int = 333) -> list[Tensor]:
    """To every integer type and f32, in range where the source is a float."""
    x = bench.random(
        (2, n), source, values="positive" if source.floating else "wide", scale=20 if source.floating else 1
    )
    targets = (each for each in (i8, i16, u16, i32, *_WIDE_INTEGERS, f32, boolean) if each is not source)
    return [_mapped(expr.cast(expr.arg(0, source), target), x, dtype=target) for target in targets]


@case("map", "Primitives", ({},), grid(source=[i8, i16, u32], target=[i64, u64]))
def widened_keeps_its_sign(bench: Bench, source: DType = i32, target: DType = i64) -> list[Tensor]:
    """A compiler that sees a cast beside its use may fold the two."""
    x, wide = bench.random((300,), source, values="wide"), expr.cast(expr.arg(0, source), target)
    formulas = wide < 0, wide < 2**31, expr.apply("abs", wide), *(expr.apply(f, wide, 3) for f in _FAMILIES["division"])
    return [_mapped(formula, x) for formula in formulas]


@case(
    "map",
    "Primitives",
    (),
    rows_of("source target", *((each, f64) for each in (f32, i32, *_WIDE_INTEGERS)), (f64, f16)),
)
def f64_cast(bench: Bench, source: DType = f32, target: DType = f64) -> Tensor:
    x = bench.random((300,), source, values="wide")
    return _mapped(expr.cast(expr.arg(0, source), target), x, dtype=target)


@case("map", "Primitives", ({},), grid(dtype=f64))
def constants_are_not_folded(bench: Bench, dtype: DType = f32) -> list[Tensor]:
    """What holds for real numbers does not for a NaN or an infinity."""
    bench.special = True
    x, a = bench.array([np.nan, np.inf, -np.inf, 0, -2, 3], dtype), expr.arg(0, dtype)
    zeros = (expr.const(0, dtype), expr.cast(expr.const(0, i32), dtype), expr.cast(a < 1, dtype))
    return [_mapped(formula, x) for formula in (*(a * zero for zero in zeros), 0 / a, a - a, a / a)]


@case(
    "copy", "Primitives", grid(dtype=i16), grid(dtype=_OPTIONAL_TYPES, layout=["transposed", "unaligned", "reversed"])
)
def typed_copy(bench: Bench, dtype: DType = i64, layout: str = "transposed") -> Tensor:
    return bench.random((9, 21), dtype, layout, "wide").copy()


@case("gather", "Primitives", grid(dtype=i64), grid(dtype=_OPTIONAL_TYPES, n=[1, 16]))
def typed_gather(bench: Bench, dtype: DType = i64, n: int = 5) -> Tensor:
    return ct.gather(bench.random((9, n), dtype, values="wide"), bench.indices([8, 0, 3, 3, 12, -1]))


@case("scatter", "Primitives", (), grid(dtype=_OPTIONAL_TYPES))
def typed_scatter(bench: Bench, dtype: DType = i64, n: int = 5) -> Tensor:
    target = bench.random((9, n), dtype, values="wide")
    ct.scatter(target, bench.indices([8, 0, 12, -1, 3]), bench.random((5, n), dtype, values="wide"))
    return target


@case("reduce", "Primitives", grid(dtype=i64), grid(dtype=[i8, u16, *_WIDE_INTEGERS, f64], n=[7, 20001]))
def typed_reduce(bench: Bench, dtype: DType = i64, n: int = 300) -> list[Tensor]:
    x = bench.random((3, n), dtype, values="wide")
    return [emit(Reduce(kind), [x], (3,), dtype.compute) for kind in ("sum", "max", "min")]


@case("cumsum", "Primitives", (), grid(dtype=[i16, *_WIDE_INTEGERS, f64], n=[300, 20001]))
def typed_cumsum(bench: Bench, dtype: DType = i64, n: int = 300) -> Tensor:
    return emit(CumSum(), [bench.random((3, n), dtype, values="wide")], (3, n), dtype.compute)


@case(
    "matmul",
    "Primitives",
    grid(dtype=i32),
    grid(dtype=[*_WIDE_INTEGERS, f64]) + grid(dtype=[i32, f64], k=5000, layout="transposed"),
)
def typed_matmul(bench: Bench, dtype: DType = i32, k: int = 37, layout: str = "dense") -> Tensor:
    a, b = (bench.random(shape, dtype, layout, "wide") for shape in ((2, 5, k), (2, k, 7)))
    return emit(Matmul(), [a, b], (2, 5, 7), dtype)

"""Every element type and optional function, natively and by emulation, against numpy."""

import math
from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.graph import dtypes, expr
from crosstie.core.graph.dtypes import dtype_of, f32, f64, i32, narrowed, promote
from crosstie.core.graph.expansions import expanded
from crosstie.core.graph.primitives import CumSum, Reduce
from crosstie.core.registry import find_device
from crosstie.core.tracing.emit import emit
from tests.support.devices import require_device
from tests.support.primitives import Basic, applied, integers, mapped, product, program, run

WIDE = ["uint32", "int64", "uint64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", *WIDE]
UNARY = ["neg", "abs", "not"]
BINARY = [
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "max",
    "min",
    "and",
    "or",
    "xor",
    "shl",
    "shr",
    "lt",
    "le",
    "eq",
    "ne",
]
DRIVERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "cuda", "opencl", "vulkan", "openvino")]


@pytest.fixture(params=["reference", "basic", *DRIVERS])
def device(request):
    if request.param == "basic":
        return Basic()
    require_device(request.param)
    return find_device(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_all_equal(found, expected):
    for place, (each, wanted) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(each, wanted, strict=True, err_msg=f"result {place}")


def test_a_named_type_is_exact_and_an_inferred_one_narrows():
    assert [dtype_of(each).name for each in ("int64", np.uint16, np.dtype("f8"), float, int)] == [
        "i64",
        "u16",
        "f64",
        "f32",
        "i32",
    ]
    assert [narrowed(np.dtype(each)).name for each in ("f8", "i1", "u8", "u1", "f2")] == [
        "f32",
        "i32",
        "i32",
        "u8",
        "f16",
    ]


def test_integers_promote_as_in_numpy_and_floats_beat_them():
    for a, b in ((a, b) for a in INTEGERS for b in INTEGERS):
        if np.result_type(a, b).kind == "f":
            with pytest.raises(ct.TraceError, match="u64"):
                promote(dtype_of(a), dtype_of(b))
        else:
            assert promote(dtype_of(a), dtype_of(b)) is dtype_of(np.result_type(a, b))
    assert promote(dtypes.f16, dtypes.i64) is dtypes.f16
    assert promote(dtypes.f16, dtypes.bf16) is f32 and promote(dtypes.bf16, f64) is f64


def test_constants_are_exact():
    assert [expr.const(n, dtype_of(t)).number for n, t in ((0.1, "f64"), (2**63 - 1, "i64"), (-1, "u64"))] == [
        0.1,
        2**63 - 1,
        2**64 - 1,
    ]


def test_a_deep_formula_with_shared_parts_is_walked_and_printed_in_linear_size():
    formula = expr.arg(0)
    for _ in range(3000):
        formula = formula * formula
    assert len(formula.steps) == 3001 and len(repr(formula)) < 100_000


@pytest.mark.parametrize("dtype", WIDE)
def test_integer_functions(device, rng, dtype):
    a, b = (integers(rng, dtype, 3000) for _ in range(2))
    calls = [(name, 1) for name in UNARY] + [(name, 2) for name in BINARY]
    found = run(lambda *xs: [applied(name, *xs[:count]) for name, count in calls], device, a, b)
    with np.errstate(all="ignore"):
        assert_all_equal(found, [expr.FUNCTIONS[name](*(a, b)[:count]) for name, count in calls])


@pytest.mark.parametrize("source", ["int8", "uint16", "int16", *WIDE])
def test_casts_from_an_integer_wrap_or_round_once(device, rng, source):
    x, targets = integers(rng, source, 1000), ["int8", "uint16", "int32", *WIDE, "bool", "float32"]
    x[0] = np.array(2**62 + 2**38 + 1).astype(source)  # just past a tie of f32
    formulas = {each: expr.cast(expr.arg(0, dtype_of(source)), dtype_of(each)) for each in targets}
    found = run(lambda x: [mapped(f, x, dtype=dtype_of(each)) for each, f in formulas.items()], device, x)
    assert_all_equal(found, [x.astype(each) for each in targets])


def test_casts_from_a_float_truncate(device, rng):
    limits = {each: np.iinfo(each) for each in ("int8", "uint16", *WIDE)}
    xs = [
        (rng.uniform(i.min, i.max, 500) * 0.99 / 2 ** rng.uniform(0, i.bits, 500)).astype("f4") for i in limits.values()
    ]
    found = run(lambda *xs: [x.astype(each) for x, each in zip(xs, limits, strict=True)], device, *xs)
    assert_all_equal(found, [x.astype(each) for x, each in zip(xs, limits, strict=True)])


@pytest.mark.parametrize(
    "dtype, width", [("int16", 50), ("uint32", 300), ("int64", 0), ("int64", 9000), ("uint64", 77)]
)
def test_reductions(device, rng, dtype, width):
    x, kinds, compute = (
        integers(rng, dtype, (3, width)),
        ["sum", "max", "min"] if width else ["sum"],
        dtype_of(dtype).compute,
    )
    x[1] = x[1] >> 40 if x.itemsize == 8 else x[1]  # high words that tie

    def along_rows(x):
        return [*(emit(Reduce(kind), [x], (3,), compute) for kind in kinds), emit(CumSum(), [x], x.shape, compute)]

    expected = [*(getattr(x, kind)(-1) for kind in kinds), x.cumsum(-1)]
    assert_all_equal(run(along_rows, device, x), [each.astype(compute.stored_as) for each in expected])


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint32", "int64", "float64"])
def test_moves_keep_every_bit(device, rng, dtype):
    x = rng.standard_normal((6, 5)) if dtype == "float64" else integers(rng, dtype, (6, 5))

    def moves(x):
        target = x.copy()
        ct.scatter(target, [4, 1], x[2:4])
        chosen = expr.where(expr.arg(0, i32) > 0, expr.arg(1, x.dtype), expr.const(7, x.dtype))
        return [
            x.T[::-1].copy(),
            ct.gather(x, [5, 0, 5]),
            target,
            mapped(chosen, ct.constant([0, 1]), x[0, :2], dtype=x.dtype),
        ]

    scattered = x[[0, 3, 2, 3, 2, 5]]
    assert_all_equal(run(moves, device, x), [x.T[::-1], x[[5, 0, 5]], scattered, np.array([7, x[0, 1]], dtype)])


@pytest.mark.parametrize("dtype, batch, depth", [("int32", (2,), 3100), ("int64", (), 33), ("uint32", (), 0)])
def test_integer_products_wrap(device, rng, dtype, batch, depth):
    a, b = integers(rng, dtype, (*batch, 3, depth)), integers(rng, dtype, (*batch, depth, 5))
    a[..., 0, :] = b[..., 0] = np.array(0x7F7F7F80).astype(dtype)  # the largest sums of digits
    assert_all_equal(run(lambda a, b: [product(a, b)], device, a, b), [a @ b])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_emulated_product_of_512_squared_needs_under_10_mb(dtype):
    jitted, arguments = program(product, Basic(), *np.zeros((2, 512, 512), dtype))
    (memory,) = jitted.plan(*arguments).summary()["memory"].values()
    assert memory["state"] + memory["working"] < 10e6


def floats(rng, dtype):
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.7, 4, np.pi / 2, -np.pi, 1e-20, 1e30, -1e30, 88.5]
    return np.concatenate(
        [edges, rng.uniform(-5, 5, 2000), rng.normal(size=2000) * 10 ** rng.uniform(-6, 3, 2000)]
    ).astype(dtype)


def assert_close(found, expected, ulps):
    with np.errstate(over="ignore"):
        expected = expected.astype(found.dtype)
    np.testing.assert_allclose(found, expected, rtol=ulps * np.finfo(found.dtype).eps)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_optional_functions_are_good_to_a_few_units(device, rng):
    x, names = floats(rng, "f4"), ["erf", "expm1", "atan", "tan"]
    x = x[~(np.isfinite(x) & (abs(x) > 1e4))]
    results = run(lambda x: [applied(name, x) for name in names], device, x)
    for name, found in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            assert_close(found, expr.FUNCTIONS[name](x.astype("f8")), 4)


def test_erf_keeps_its_last_place_near_one():
    x = np.linspace(-5, -2, 3001, dtype="f4")
    found = expr.evaluate(expanded(expr.apply("erf", expr.arg(0))), x)
    assert abs(found - expr.FUNCTIONS["erf"](x.astype("f8"))).max() < 0.8 * 2.0**-24


@pytest.mark.parametrize(("source", "target"), [("float32", "int32"), ("float16", "int16"), ("uint32", "float32")])
def test_the_bits_of_a_computed_value_are_read_as_another_type(device, source, target):
    x = np.array([1, 100, 77] if "float" in source else [2**29, 2**29 + 2**22, 2**29 + 5], source)
    np.testing.assert_array_equal(run(lambda x: ct.bitcast(x + x, target) + 1, device, x), (x + x).view(target) + 1)


def test_fmod_and_float_bits_are_exact(device, rng):
    a, b = (rng.choice([-1, 1], (2, 4000)) * 2 ** rng.uniform(-100, 127, (2, 4000))).astype("f4")
    edges = floats(rng, "f4")[:15]
    a, b = (
        np.concatenate([a, np.repeat(edges, 15), [1e9]], dtype="f4"),
        np.concatenate([b, np.tile(edges, 15), [6.2831855]], dtype="f4"),
    )
    rest, bits = run(lambda a, b: [applied("fmod", a, b), applied("float_bits", a)], device, a, b)
    with np.errstate(all="ignore"):
        assert_close(rest, np.fmod(a, b), 0)
    assert_close(bits.view("f4"), a, 0)


def test_f64_is_never_narrowed(device, rng):
    x, names = floats(rng, "f8"), sorted(expr.FLOAT_ONLY - {"div", "pow", "fmod", "float_bits"})
    square = x[15:79].reshape(8, 8)

    def everything(x, square):
        bits = applied("f64_from_bits", applied("float_bits", x))
        return [
            *(applied(name, x) for name in names),
            applied("div", x[1:], x[:-1]),
            bits,
            product(square, abs(square)),
        ]

    *found, multiplied = run(everything, device, x, square, strict=False)
    with np.errstate(all="ignore"):
        for each, expected in zip(
            found, [*(expr.FUNCTIONS[name](x) for name in names), x[1:] / x[:-1], x], strict=True
        ):
            assert_close(each, expected, 16)
    np.testing.assert_allclose(multiplied, square @ abs(square), atol=1e-13, rtol=0)


def test_f64_arithmetic_under_strict_is_a_clear_error():
    with pytest.raises(ct.PlanError, match="does not declare f64.*Without strict"):
        run(lambda x: [applied("add", x, x)], Basic(), np.ones(3))


def test_constants_are_not_folded_past_a_nan(device):
    x, a = np.array([np.nan, np.inf, -np.inf, 0, -2, 3], "f4"), expr.arg(0)
    zero = expr.cast(expr.const(0, i32), f32)
    formulas = [a * 0, 0 / a, a - a, a / a, a * zero, a * expr.cast(a < 1, f32), a * math.inf, a + 0, a / 0, 0 - a]
    for found, formula in zip(run(lambda x: [mapped(each, x) for each in formulas], device, x), formulas, strict=True):
        assert repr(found) == repr(expr.evaluate(formula, x)), formula


def test_long_sums_are_not_serial(device):
    x = np.full(10**6, 0.1, "f4")
    total, running, dot = run(lambda x: [ct.sum(x), ct.cumulative_sum(x), x @ (x * 10)], device, x)
    assert dot == pytest.approx(1e5, rel=1e-4)
    assert total == pytest.approx(1e5, rel=1e-5)
    np.testing.assert_allclose(running, x.cumsum(dtype="f8"), rtol=1e-4)


def test_the_plan_names_both_routes():
    jitted, arguments = program(
        lambda x, n: [applied("erf", x), applied("neg", n)], Basic(), np.ones(3, "f4"), np.ones(3, "i8")
    )
    text = jitted.plan(*arguments).explain()
    assert "with expanded functions, because it does not declare the function erf" in text
    assert "in emulated types, because it does not declare i64" in text


def test_declarations_are_checked_and_say_what_is_emulated():
    assert {each.name for each in Capabilities().emulated_dtypes} == {"i8", "i16", "i64", "u16", "u32", "u64"}
    assert not Capabilities().with_types(dtypes.ELEMENT_TYPES).emulated_dtypes
    with pytest.raises(ct.DeviceError, match="cannot hold 'i64'"):
        replace(Capabilities(), dtypes={"i64"})


@pytest.mark.slow
@pytest.mark.needs_device("openvino")
@pytest.mark.parametrize("flipped", [False, True])
def test_openvino_cuts_ragged_long_rows_into_blocks(rng, flipped):
    a, b = rng.integers(-3, 4, (2, 3, 20_011)).astype("f4"), rng.integers(-3, 4, (2, 20_011, 5)).astype("f4")
    stored = [np.ascontiguousarray(x.mT if flipped else x) for x in (a, b)]

    def sums(*stored):
        a, b = (x.mT if flipped else x for x in stored)
        return [a @ b, ct.sum(a, axis=-1), ct.cumulative_sum(a, axis=-1)]

    assert_all_equal(run(sums, "openvino", *stored), [a @ b, a.sum(-1), a.cumsum(-1)])


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_a_long_chain_of_squares_of_a_broadcast_operand_compiles(device, dtype):
    x, power = np.arange(40, dtype=dtype), expr.arg(1, dtype_of(dtype))
    for _ in range(31):
        power = power * power + 2
    formula = expr.arg(0, dtype_of(dtype)) + power
    assert_all_equal(run(lambda x: [mapped(formula, x, x[3])], device, x), [expr.evaluate(formula, x, x[3])])

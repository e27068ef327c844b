"""Every function of single elements gives numpy's type and value, for each type and at each pair of edge values."""

import math

import numpy as np
import pytest

import crosstie as ct
import crosstie.array_api as xp
from tests.support.arrays import FLOATS, INTEGERS, TYPES, departure, edges, on_devices_and_types, run
from tests.support.devices import on_devices

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMBERS, BITS = (*INTEGERS, *FLOATS), ("bool", *INTEGERS)
UNARY = {
    TYPES: "abs isfinite isinf isnan logical_not ceil floor trunc",
    NUMBERS: "negative positive sign square round",
    BITS: "bitwise_invert",
    FLOATS: "acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 reciprocal signbit sin sinh sqrt "
    "tan tanh",
}
BINARY = {
    TYPES: "add multiply maximum minimum equal not_equal less less_equal greater greater_equal logical_and "
    "logical_or logical_xor",
    NUMBERS: "subtract floor_divide remainder",
    BITS: "bitwise_and bitwise_or bitwise_xor",
    INTEGERS: "bitwise_left_shift bitwise_right_shift",
    FLOATS: "atan2 copysign divide hypot logaddexp nextafter pow",
}
OUR_OWN = {
    "erf": np.vectorize(math.erf),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
}
# Errors of these are bounded beside 1, or beside the argument, and not beside a result near 0.
ABSOLUTE = {"log", "log2", "log10", "logaddexp", "softplus", "gelu", "acosh", "sin", "cos", "tan"}
SIGNED_ZEROS = {"ceil", "trunc", "round", "copysign", "atan2", "remainder", "asin", "sinh", "asinh", "atanh"}


def names(table, dtype):
    return [name for types, listed in table.items() if dtype in types for name in listed.split()]


def problems(results, expected):
    found = {name: departure(results[name], values, name in ABSOLUTE) for name, values in expected.items()}
    for name in SIGNED_ZEROS & set(expected):
        zeros = (expected[name] == 0) & (results[name] == 0)
        found[name] = found[name] or departure(np.signbit(results[name]) & zeros, np.signbit(expected[name]) & zeros)
    return {name: words for name, words in found.items() if words}


@on_devices_and_types()
def test_functions_of_one_value(device, dtype):
    x, own = edges(dtype), OUR_OWN if dtype in FLOATS else {}
    # A device may take an angle as off by its last bit, which a huge one's sine does not survive.
    angles = np.where(abs(x) > 30, 0, x).astype(dtype)

    def compute(library, x, angles):
        return {
            name: getattr(library, name)(angles if name in ("sin", "cos", "tan") else x) for name in names(UNARY, dtype)
        }

    def ours(x, angles):
        return compute(xp, x, angles) | {name: getattr(ct, name)(x) for name in own}

    expected = compute(np, x, angles) | {name: rule(x.astype(np.float64)).astype(dtype) for name, rule in own.items()}
    assert not problems(run(ours, device, *(xp.asarray(each, device=device) for each in (x, angles))), expected)


@on_devices_and_types()
def test_functions_of_two_values(device, dtype):
    a, b = edges(dtype)[:, None], edges(dtype)
    exponents = b[b >= 0]

    def compute(library, a, b, exponents):
        results = {name: getattr(library, name)(a, b) for name in names(BINARY, dtype)}
        if dtype in INTEGERS:
            results["integer pow"] = library.pow(a, exponents)
        if dtype in NUMBERS:
            results["fmod"] = (np if library is np else ct).fmod(a, b)
            results["clip"] = library.clip(a, b, 100)
            results["powers"] = a**2 + a**3
        return results | {"where": library.where(a < b, a, b)}

    arrays = (xp.asarray(each, device=device) for each in (a, b, exponents))
    results = run(lambda *arrays: compute(xp, *arrays), device, *arrays)
    assert not problems(results, compute(np, a, b, exponents))


@on_devices_and_types(sample=("uint64",))
def test_conversions(device, dtype):
    x = edges(dtype)
    # What a float outside an integer type becomes is left to the device, as in numpy.
    x = x[(x >= 0) & (x < 128)] if dtype in FLOATS else x
    results = run(lambda x: {to: xp.astype(x, to) for to in TYPES}, device, xp.asarray(x, device=device))
    assert not problems(results, {to: x.astype(to) for to in TYPES})


@pytest.mark.parametrize("dtype", FLOATS)
def test_nextafter_moves_by_exactly_one_value(dtype):
    x = np.concatenate([edges(dtype), [np.finfo(dtype).max, np.finfo(dtype).tiny]]).astype(dtype)
    found = xp.nextafter(xp.asarray(x[:, None], device="reference"), x)
    np.testing.assert_array_equal(found, np.nextafter(x[:, None], x))


@on_devices("reference", "cpu", slow=["cuda", "opencl", "vulkan", "openvino"])
def test_results_that_were_once_silently_wrong(device):
    def array(values, dtype=None):
        return ct.asarray(values, dtype, device)

    v, m = array([10, 20, 30]), array([False, False, True])
    v[m * m] = 0
    assert (v.tolist(), (m + m).tolist()) == ([10, 20, 0], [False, False, True])
    a, b = np.float32([1e9, 1e8, 1.0]), np.float32([6.2831855, 3, 0.1])
    assert ((array(a) % b).tolist(), (array(a) // b)[2].item()) == ((a % b).tolist(), 9)
    assert (array([200], ct.u8) * np.int32(2)).tolist() == [400]
    assert (array([2, 3]) ** array([32, 40])).tolist() == (np.int32([2, 3]) ** np.int32([32, 40])).tolist()
    assert (array([1, -1, -1, 2, 0]) ** array([-1, -1, -2, -1, -3])).tolist() == [1, -1, 1, 0, 0]
    assert ct.argmax(array([3, ct.inf, ct.nan, 5])).item() == ct.argmin(array([3, 1, ct.nan, ct.nan])).item() == 2
    assert ct.isnan(array([ct.nan, ct.inf]) * 0).tolist() == [True, True]
    assert ct.sum(ct.full(10**6, 0.1, device=device)).item() == pytest.approx(100_000, rel=1e-4)
    assert (array([1, 255], ct.u8) < 300).tolist() == (array([1, 2]) != 2**40).tolist() == [True, True]
    assert ct.top_k(array([2**30, 2**30 + 1]), 1)[1].tolist() == [1]


def test_host_data_does_not_narrow_beside_a_wide_array():
    x = ct.zeros(1, ct.f64, "reference")
    assert (
        (x + np.array([0.1])).item()
        == ct.add([0.1], x).item()
        == (x + 0.1).item()
        == (np.float64(0.1) + x).item()
        == 0.1
    )
    x[:] = np.array([0.3])
    assert x.item() == 0.3
    assert (ct.asarray([1], ct.i64, "reference") + np.array([2**40])).item() == 2**40 + 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ct.maximum(x, 300), "300 does not fit in u8"),
        (lambda x: x + -1, "-1 does not fit in u8"),
        (lambda x: x.astype(ct.u64) + x.astype(ct.i8), "no integer type holds both"),
        (lambda x: (x > 0).__iadd__(1), "cut i32 to bool"),
        (lambda x: x.__iadd__(x[:, None]), "cannot go in place"),
        (lambda x: ct.gelu(x, approximate="sigmoid"), "'none' or 'tanh'"),
        (lambda x: x + ct.ones(2, device="cpu"), "reference:0 and cpu:0"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(ct.TraceError, match=message):
        mistake(ct.asarray([100, 1], ct.u8, "reference"))

"""The functions that OpenVINO lacks, or would take through f32."""

import operator
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct

RNG = np.random.default_rng(1)
EDGES = [0, 1, -1, 2, -2, 7, -7, 31, 33, 2**24, 2**24 + 1, -(2**24) - 1, 2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31]
INTEGERS = np.array([*EDGES, *(RNG.integers(-(2**31), 2**31, 150) >> RNG.integers(0, 31, 150))], np.int32)
FLOATS = np.array(
    [0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-5, -1e-9, 0.099, 0.11, 88, 88.7, 89, -90, 1e30, np.inf, -np.inf, np.nan], "f4"
)


@pytest.mark.parametrize(
    "function",
    [
        *(
            getattr(operator, name)
            for name in ("add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "lt", "le", "eq")
        ),
        ct.maximum,
        lambda a, b: ct.where(a < b, abs(a), ~b),
        lambda a, b: (a + 1) * 1664525 + 16777217 - b,
        lambda a, b: (a.astype(ct.u8) + b.astype(ct.u8)).astype(ct.i32),
    ],
)
def test_integers_are_exact(on_both, function):
    for found, expected in on_both(lambda a, b: [function(a, b)], INTEGERS[:, None], INTEGERS):
        np.testing.assert_array_equal(found, expected)


def test_integer_reductions_are_exact(on_both):
    rows = np.stack([INTEGERS, INTEGERS % 3 + 2**30, -(INTEGERS % 3) - 2**30])
    reductions = (ct.sum, ct.max, ct.min, ct.cumulative_sum)
    for found, expected in on_both(lambda x: [each(x, axis=-1) for each in reductions], rows):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "function",
    [ct.exp, ct.log, ct.log1p, ct.tanh, ct.sqrt, ct.floor, ct.sigmoid, ct.silu, ct.softplus, lambda x: x**-0.5],
)
def test_functions_at_the_edges(on_both, function):
    for found, expected in on_both(lambda x: [function(x)], FLOATS):
        np.testing.assert_allclose(found, expected, rtol=2e-6, atol=1e-36)


def test_a_computed_nan_passes_through_bounds(on_both):
    def function(x):
        image, taps = x.reshape(1, 1, 1, -1), ct.constant(np.ones((2, 1, 1, 1), "f4"))
        return ct.clip(x, -1, 1), ct.relu(x * 2), ct.minimum(x + x, 2), ct.relu(ct.conv(image, taps) + 1)

    for found, expected in on_both(function, FLOATS):
        np.testing.assert_array_equal(found, expected)


def test_infinities_and_nans_pass_through_rows(on_both):
    rows = np.stack(np.broadcast_arrays(FLOATS[:, None], FLOATS), -1)

    def function(x):
        return ct.max(x, axis=-1), ct.min(x, axis=-1), ct.maximum(x[..., 0], x[..., 1]), *ct.top_k(x, 2)

    for found, expected in on_both(function, rows):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [ct.f16, ct.bf16])
def test_narrow_floats_round_to_nearest_even_inside_a_model(on_both, dtype):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.concatenate(
        [(halves[1:] + halves[:-1]) / 2, (np.arange(0x80, 0x7F80, dtype="u4") << 16 | 0x8000).view("f4")]
    )
    x = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf), FLOATS, np.float32([65519.9, 65520])])
    for found, expected in on_both(lambda x: [x.astype(dtype).astype(ct.f32)], x):
        np.testing.assert_array_equal(found, expected)


def test_quotients_are_correctly_rounded():
    x = np.arange(1, 200, dtype="f4")
    found = ct.jit(lambda a, b: (a / b, a / 47), "openvino", strict=True)(x[:, None], x)
    np.testing.assert_array_equal(found[0], x[:, None] / x)
    np.testing.assert_array_equal(found[1], x[:, None] / 47)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 1e6) * 0.1,
        lambda x: x + 12582912.0 + -12582912.0,
        lambda x: x * 1e30 * 1e30,
        lambda x: 1 / -x,
        lambda x: x / 3 / 7,
    ],
)
def test_arithmetic_with_constants_is_not_regrouped(function):
    x = np.float32([0, 1.3, -2.5, 1e6 + 0.0625])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ct.jit(function, "openvino", strict=True)(x), function(x))


def test_a_model_keeps_the_numbers_that_it_was_given():
    run, x = ct.jit(lambda x: -x * 3 + 0.5, "openvino", strict=True, check=False), np.float32([1, 2])
    run(x)
    # numpy hands out the small blocks that were freed last.
    others = [np.array(99, np.float32) for _ in range(64)]
    np.testing.assert_array_equal(run(x), [-2.5, -5.5])
    del others


def test_casts_to_integers_truncate(on_both):
    x = np.float32([-2.7, -0.5, 0.5, 1.5, 2.5, 2.7, 2**30])
    for found, expected in on_both(
        lambda x: [x.astype(ct.i32), (x * 1.5).astype(ct.i32) + 1, x.astype(ct.i32) * 0.5], x
    ):
        np.testing.assert_array_equal(found, expected)


def test_no_function_overwrites_an_operand_that_its_fused_kernel_still_needs():
    x = np.linspace(0.1, 3, 40, dtype="f4")
    unary = [ct.exp, ct.log, ct.log1p, ct.sqrt, ct.tanh, ct.erf, ct.floor, ct.sin, ct.cos, ct.isnan, ct.relu, abs]
    binary = [ct.maximum, ct.minimum, operator.pow, operator.truediv, operator.lt, operator.le, operator.eq]

    def function(x):
        a, b = x * 2, x + 1
        return [*(each(a) + a for each in unary), *(each(a, b) + a + b for each in binary)]

    found, expected = (ct.jit(function, name, strict=True, check=False)(x) for name in ("openvino", "reference"))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_nor_does_one_with_only_avx2():
    name = test_no_function_overwrites_an_operand_that_its_fused_kernel_still_needs.__name__
    subprocess.run(
        [sys.executable, "-c", f"from {__name__} import {name}; {name}()"],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        cwd=Path(__file__).parents[3],
        check=True,
    )

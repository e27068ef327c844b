"""A float argument is fed on each call, and a function that looks at its value is traced for each."""

import copy
import json
import math
import struct

import numpy as np
import pytest

import crosstie as ct
from tests.support.counting import CountingCpu

X = np.arange(4, dtype=np.float32)
VALUES = [0.5, 2.25, 0.5, 7.0, 2.25]


def results_and_traces(function, values=VALUES):
    traces = []
    run = ct.jit(lambda x, s: traces.append(0) or function(x, s), "reference")
    return [run.submit(X, value).result() for value in values], len(traces)


@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_two_thousand_floats_compile_once(kind):
    device = CountingCpu()
    run = ct.jit(lambda x, s: ct.softmax(x * s), device)
    scales = np.linspace(-2, 2, 2000)
    found = [run.submit(X, kind(scale)).result() for scale in scales]
    wanted = np.exp(scales[:, None] * X)
    np.testing.assert_allclose(found, wanted / wanted.sum(1, keepdims=True), rtol=1e-5)
    assert device.counts["compile"] == 1


def filled(x, s):
    x = x.copy()
    x[1:] = s
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: s * x + (1 - s) / (s**2 + abs(-s)) - s // 2 + s % 2,
        lambda x, s: x * ((s + 1e9) - 1e9),
        lambda x, s: x * s if isinstance(s, float) else None,
        lambda x, s: (x > s) * 1,
        filled,
    ],
)
def test_arithmetic_is_done_on_each_call_in_double_precision(function):
    found, traces = results_and_traces(function)
    np.testing.assert_allclose(found, [function(X, value) for value in VALUES], rtol=1e-6)
    assert traces == 1


@pytest.mark.parametrize(
    "read",
    [
        float,
        int,
        round,
        math.sqrt,
        math.floor,
        np.exp,
        np.float32,
        copy.deepcopy,
        lambda s: 1 if s * 2 > 2 else 5,
        lambda s: max(s, 1.0),
        lambda s: len(f"{s}"),
        lambda s: float(f"{s:.1f}"),
        lambda s: {0.5: 3}.get(s, 4),
        lambda s: int(s.is_integer()),
        lambda s: np.array([s, s]).sum(),
        lambda s: (np.ones(2) * s)[0],
        lambda s: struct.unpack("d", struct.pack("d", s))[0],
    ],
)
def test_a_value_that_is_read_is_traced_once_for_each(read):
    found, traces = results_and_traces(lambda x, s: x * read(s))
    np.testing.assert_allclose(found, [X * read(value) for value in VALUES], rtol=1e-6)
    assert traces == len(set(VALUES))


def guarded_inverse(s):
    try:
        return 1 / s
    except ZeroDivisionError:
        return -1.0


@pytest.mark.parametrize("values", [[0.5, 0.0, 2.0, 0.0], [0.0, 0.5, -0.0, 2.0]])
@pytest.mark.parametrize("host", [guarded_inverse, lambda s: float.__add__(s, 1.0), lambda s: len(json.dumps(s))])
def test_code_that_needs_a_true_float_gets_one(host, values):
    np.testing.assert_allclose(results_and_traces(lambda x, s: x * host(s), values)[0], [X * host(s) for s in values])


def test_a_float_that_an_op_or_a_loader_keeps_is_never_stale():
    found, _ = results_and_traces(lambda x, s: ct.rms_norm(x, eps=s))
    np.testing.assert_allclose(found, [X / np.sqrt((X * X).mean() + s) for s in VALUES], rtol=1e-6)
    run = ct.jit(lambda x, s: x * ct.lazy_constant(lambda: np.float32([s]), [1], ct.f32), "reference")
    run.plan(X, 100.0)
    np.testing.assert_array_equal([run(X, s) for s in VALUES], [X * s for s in VALUES])


def test_only_the_float_that_is_read_counts():
    traces = []
    run = ct.jit(lambda x, s, t: traces.append(0) or (x * s if t > 0 else x + s), "reference")
    for s in VALUES:
        np.testing.assert_array_equal([run(X, s, 1.0), run(X, s, -1.0)], [X * s, X + s])
    assert len(traces) == 2


def test_special_values_arrive():
    values = [math.inf, math.nan, -0.0, 1e300]
    found, traces = results_and_traces(lambda x, s: x[1] * s, values)
    assert ([repr(float(each)) for each in found], traces) == (["inf", "nan", "-0.0", "inf"], 1)

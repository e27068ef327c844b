"""Array programs mean what numpy means, on the devices that every machine has."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import crosstie as ct
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.core.contract.capabilities import Capabilities
from tests.support.devices import on_devices

SHAPE = (3, 4, 5)
X = np.arange(60, dtype=np.float32).reshape(SHAPE) / 7 - 4
keys = arrays.basic_indices(SHAPE, allow_newaxis=True)


def run(function, *arguments, device="reference", **options):
    return ct.jit(function, device, **options).submit(*arguments).result()


def plain_device():
    return SimulatedDevice(Simulation(), capabilities=Capabilities())


@given(key=keys, order=st.permutations(range(3)))
def test_views_read_as_in_numpy(key, order):
    turned = np.ascontiguousarray(X.transpose(np.argsort(order)))
    got = run(lambda x: ct.permute_dims(x, order)[key].reshape(-1), turned)
    np.testing.assert_array_equal(got, X[key].reshape(-1))


@settings(max_examples=60)
@given(key=keys, strided=st.booleans())
def test_an_overlapping_write_gives_numpys_result_with_or_without_strided_copies(key, strided):
    def write(x):
        x[key] = x[::-1, ::-1][key]

    expected, device = X.copy(), "reference" if strided else plain_device()
    write(expected)
    state = ct.asarray(X, device=device)
    run(write, state, device=device, strict=True)
    np.testing.assert_array_equal(np.asarray(state), expected)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.sum(x, axis=(0, 2), keepdims=True),
        lambda m, x: m.mean(x, axis=1) - m.max(x) * m.min(x, axis=1),
        lambda m, x: m.argmax(m.sin(x), axis=1),
        lambda m, x: m.cumulative_sum(x, axis=1),
        lambda m, x: m.where(x > 0, m.sqrt(m.abs(x)), m.exp(x)),
        lambda m, x: m.concat([x, x[:, :1]], axis=1) @ x[0].T,
        lambda m, x: m.stack([x[0], m.clip(x[1], -1, 1)], axis=-1),
        lambda m, x: m.take(x, np.array([3, 0, -1]), axis=1),
        lambda m, x: m.take_along_axis(x, m.argmax(x, axis=2, keepdims=True), axis=2),
        lambda m, x: (m.astype(x * 9, m.int32) // 4) % 3 << 2,
        lambda m, x: m.any(x > 4, axis=0) & ~m.all(x < 0, axis=0),
        lambda m, x: x[3:3] * 2,
    ],
)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_functions_agree_with_numpy(formula, device):
    got, expected = run(lambda x: formula(ct, x), X, device=device), formula(np, X)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def test_the_example_of_the_readme_writes_into_the_callers_array():
    def step(cache, x, w):
        y = ct.softmax(ct.rms_norm(x, eps=1e-6) @ w.T, axis=-1)
        cache[:, 2:6] = y
        return ct.sum(y, axis=0)

    cache, x, w = ct.zeros((4, 8)), X[0, :, ::-1], X[1]
    total = np.asarray(ct.jit(step, strict=True)(cache, x, w))
    scores = np.exp(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) @ w.T)
    expected = scores / scores.sum(-1, keepdims=True)
    np.testing.assert_allclose(total, expected.sum(0), rtol=1e-5)
    np.testing.assert_allclose(np.asarray(cache), np.pad(expected, ((0, 0), (2, 2))), rtol=1e-5)


def test_a_numpy_argument_is_written_in_place():
    target = np.zeros((4, 8), np.float32)
    ct.jit(lambda x: x.__setitem__(0, 7), "reference").submit(target[::2, 1:3])
    assert target.sum() == 14 and target[0, 1] == 7


def test_results_and_arguments_are_not_confused_between_calls():
    double = ct.jit(lambda x: x * 2, "cpu")
    states = [ct.full(3, float(n), device="cpu") for n in range(12)]
    results = [double(state) for state in states * 2]
    assert [float(each[0]) for each in results] == [2.0 * n for n in range(12)] * 2


def test_threads_share_a_function_and_a_device():
    device, totals = SimulatedDevice(Simulation()), {}
    shared = ct.jit(lambda x: ct.sum(x), device)

    def work(n):
        own = ct.jit(lambda x: x + n, device)
        totals[n] = {float(shared.submit(np.asarray(own(np.ones(4)))).result()) for _ in range(30)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {n: {4.0 * (n + 1)} for n in range(4)}


def test_temporaries_reuse_memory():
    def function(x):
        for _ in range(20):
            x = ct.softmax(x)
        return x

    memory = ct.jit(function, "reference").plan(np.ones(1024, np.float32)).summary()["memory"]
    assert memory["reference:0"]["working"] == 4 * 4096  # the argument, the result, and two that take turns


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x[0, :2], "shape"),
        (lambda x: x @ x, "cannot multiply"),
        (lambda x: x.reshape(7), "cannot reshape"),
        (lambda x: x[5], "out of"),
        (lambda x: ct.sum(x, axis=3), "axis"),
        (lambda x: x if x > 0 else -x, "ct.where"),
        (lambda x: x << 1, "needs integers"),
        (lambda x: x.astype("complex64"), "no type"),
        (lambda x: ct.constant(X).__setitem__(0, x[0]), "constant cannot be written"),
        (lambda x: (x, "done"), "real numbers .* not 'done'"),
        (lambda x: x + [1, None], r"real numbers .* not \[1, None\]"),
        (lambda x: x + np.ma.masked_less(X, 0), "has no mask"),
        (lambda x: x + ct.lazy_constant(lambda: np.ones(5), [5], ct.f32), "20 bytes of float32, but .* float64"),
        (lambda x: x + ct.lazy_constant(lambda: np.ones(5, np.int32), [5], ct.f32, "w"), "w of shape .* int32"),
        (lambda x: x + ct.lazy_constant(lambda: X[0, 0, :2], [5], ct.f32), r"gave float32 \(2,\)"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(ct.TraceError, match=message):
        run(mistake, X)


def test_numpys_bfloat16_keeps_its_type():
    halves = np.array([1.5, 2**100], pytest.importorskip("ml_dtypes").bfloat16)
    for array in (ct.asarray(halves, device="reference"), ct.jit(ct.positive, "reference")(halves)):
        assert (array.dtype, array.tolist()) == (ct.bf16, [1.5, 2**100])


@pytest.mark.parametrize(("columns", "dtype"), [(2**15 - 1, ct.i32), (2**15, ct.i64)])
def test_a_count_of_booleans_has_a_type_that_holds_it(columns, dtype):
    def counts(row):
        every = ct.broadcast_to(row, (2**16, columns))
        found.extend([ct.sum(every), ct.count_nonzero(every), ct.cumulative_sum(every.reshape(-1))])

    found = []
    ct.jit(counts, "reference").plan(np.ones(1, bool))
    assert [each.dtype for each in found] == [dtype] * 3


@on_devices("reference", "cpu", slow=["openvino"])
def test_a_rope_of_no_pairs_and_a_window_past_any_position_change_nothing(device):
    x, where = np.random.default_rng(0).normal(size=(1, 3, 2, 8)).astype(np.float32), ([0], [[0, 1, 2]])

    def step(x, table):
        windows = (ct.cached_attention(x, x + 1, x * 2, *where, window=each) for each in (0, 2**40))
        return ct.rope(x, table, where[1]), *windows

    turned, unlimited, wide = ct.jit(step, device)(x, np.ones((5, 0, 2), np.float32))
    np.testing.assert_array_equal(turned, x)
    np.testing.assert_array_equal(wide, unlimited)

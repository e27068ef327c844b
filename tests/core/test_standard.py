"""Names and keywords mean what they mean in the Python array API standard, with numpy as the judge."""

from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crosstie as ct

X = np.random.default_rng(0).permutation(60).reshape(3, 4, 5).astype(np.float32) / 4 - 7
N = (X * 4).astype(np.int32)
EDGES = np.float32([0, -0.5, 0.5, 1.5, -2.5, 0.49999997, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf, -np.inf, np.nan])
UNARY = "positive square sign ceil trunc round isnan isinf isfinite logical_not".split()  # noqa: SIM905
BINARY = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor".split()  # noqa: SIM905
BITWISE = [f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")]

FORMULAS = {
    "edges": lambda m, x, n: [getattr(m, name)(each) for name in UNARY for each in (m.asarray(EDGES), n)],
    "floats": lambda m, x, n: [m.log2(x + 8), m.log10(x + 8), m.tan(x / 8), m.reciprocal(x + 8), +x * m.pi],
    "comparisons": lambda m, x, n: [getattr(m, name)(n % 3, x // 4) for name in BINARY],
    "bits": lambda m, x, n: [m.bitwise_invert(n), *(getattr(m, name)(n, n % 5) for name in BITWISE)],
    "division": lambda m, x, n: [x // 1.5, x % -1.5, 7 % (x + 8), m.floor_divide(n, -4), m.remainder(n, 2.5)],
    "powers": lambda m, x, n: [n**5, 3 ** (n % 20), m.pow(m.sign(n), n + 28), n**0, n**2.0],
    "products": lambda m, x, n: [(n + 5000) @ (n[0].T + 4000), n[0, 0] @ n[1, 1], m.vecdot(x, x[0], axis=-2)],
    "spread": lambda m, x, n: [m.var(x), m.std(n, axis=(0, 2), correction=1, keepdims=True), m.count_nonzero(n % 2)],
    "places": lambda m, x, n: [m.argmin(x), m.argmin(n + 2**30, axis=1, keepdims=True), m.argmin(x > 0, axis=0)],
    "sums": lambda m, x, n: [m.sum(x, dtype=m.int32), m.cumulative_sum(n, axis=1, include_initial=True)],
    "axes": lambda m, x, n: [m.moveaxis(x, (0, 2), (1, 0)), m.expand_dims(x, axis=(0, -1)), m.matrix_transpose(x)],
    "views": lambda m, x, n: [m.squeeze(x[:1, :, :1], axis=-1), m.flip(x), m.flip(x, axis=1), *m.unstack(x, axis=1)],
    "joins": lambda m, x, n: [m.concat([x, x[0]], axis=None), m.roll(x, 7), m.roll(x, (1, -6), axis=(0, 2))],
    "repeats": lambda m, x, n: [m.tile(x, (2, 1)), m.tile(x[0, 0], (2, 3)), m.repeat(x, 2, axis=1), m.repeat(n, 2)],
    "triangles": lambda m, x, n: [m.tril(x), m.triu(n > 0, k=1), *m.broadcast_arrays(x[:, :1], n[0])],
    "making": lambda m, x, n: [m.zeros(2, dtype=None), m.ones_like(n), m.full_like(x, 2), m.eye(2, 3, k=1)],
    "ranges": lambda m, x, n: [m.arange(7, step=2), m.linspace(0, 1, 4, endpoint=False), m.zeros_like(x > 0)],
    "no axes": lambda m, x, n: [m.sum(x[0, 0, 0]), m.argmax(x[0, 0, 0]), m.flip(x[0, 0, 0]), m.stack([x[1, 1, 1]])],
    "empty": lambda m, x, n: [m.sum(x[:0], axis=0), x[..., :0] @ x[0, :0], n[..., :0] @ n[0, :0], m.roll(x[:0], 1)],
}


def run(function, *arguments, device="reference"):
    return ct.jit(function, device).submit(*arguments).result()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_results_have_numpys_shape_kind_and_values(name, device):
    results = run(lambda x, n: FORMULAS[name](ct, x, n), X, N, device=device)
    for got, expected in zip(results, map(np.asarray, FORMULAS[name](np, X, N)), strict=True):
        assert (got.shape, got.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(got, expected, rtol=1e-5 * (got.dtype.kind == "f" and name != "edges"))


IDS = [np.array([2, 0]), np.array([-1, 1]), np.array([[1], [0]])]
parts = st.sampled_from([*IDS, 1, slice(None), slice(None, None, -1), slice(1, 3)])


@given(st.lists(parts, min_size=1, max_size=3), st.lists(st.sampled_from([None, ...]), unique=True), st.data())
def test_arrays_index_as_in_numpy(key, extras, data):
    for extra in extras:
        key.insert(data.draw(st.integers(0, len(key))), extra)

    def move(x, *ids):
        given = iter(ids)
        index = tuple(next(given) if isinstance(part, np.ndarray) else part for part in key)
        before = x[index] * 1
        x[index] = before + 100
        return before

    ids, ours, theirs = [part for part in key if isinstance(part, np.ndarray)], X.copy(), X.copy()
    np.testing.assert_array_equal(run(move, ours, *ids), move(theirs, *ids), strict=True)
    np.testing.assert_array_equal(ours, theirs)


def test_a_mask_chooses_the_cells_that_are_written():
    def clear(x):
        x[x < 0] = 0
        x[np.array([True, False, False])] = 9

    ours, theirs = X.copy(), X.copy()
    run(clear, ours)
    clear(theirs)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: ct.astype(x, ct.f32),
        lambda x: ct.asarray(x, copy=True),
        lambda x: ct.reshape(x, -1, copy=True),
        ct.clip,
    ],
)
def test_writing_a_copy_leaves_the_original(copy):
    x = X.copy()
    run(lambda x: copy(x).__setitem__(0, 1), x)
    np.testing.assert_array_equal(x, X)


def test_a_deep_copy_has_memory_of_its_own_on_the_same_device():
    array = ct.ones(2, device="reference")
    twin = deepcopy(array)
    twin[0] = 5
    assert (f"{array[0]:.1f} {twin[0]:.1f}", twin.device) == ("1.0 5.0", array.device)
    with pytest.raises(ValueError, match="makes a copy"):
        np.asarray(array, copy=False)


def test_cells_of_a_float64_argument_that_are_not_written_keep_their_precision():
    x = np.array([0.1, 1e300, 0.3])
    run(lambda x: x.__setitem__(2, 7), x)
    assert x.tolist() == [0.1, 1e300, 7]


def test_an_array_of_another_library_is_read_on_each_call():
    class Foreign:
        values = np.ones(2)

        def __array__(self, dtype=None, copy=None):
            return self.values

    array, total = Foreign(), ct.jit(ct.sum, "reference")
    assert total(array).item() == 2
    array.values = np.full(2, 5)
    assert total(array).item() == 10


def test_jit_decorates_functions_and_methods():
    class Layer:
        def __init__(self, gain):
            self.gain = gain

        @ct.jit(device="reference", strict=True)
        def apply(self, x):
            """Scale it."""
            return x * self.gain

    results = [Layer(gain).apply(ct.arange(3, device="reference")) for gain in (2, 3)]
    assert [each.tolist() for each in results] == [[0, 2, 4], [0, 3, 6]]
    assert (str(results[0]), results[0].device.backend, Layer.apply.__doc__) == ("[0 2 4]", "reference", "Scale it.")
    assert Layer(2).apply.submit(np.arange(3)).result().tolist() == [0, 2, 4]
    assert Layer(2).apply.plan(np.arange(3)).summary()["launches"] == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: x[x > 0], "depend on the values"),
        (lambda x, n: x[:, [4]], "out of range"),
        (lambda x, n: x[True], "ct.where"),
        (lambda x, n: x.__setitem__(x > 0, x), "one value"),
        (lambda x, n: n.__iadd__(0.5), "cut floats"),
        (lambda x, n: n.__setitem__(0, 2**40), "does not fit"),
        (lambda x, n: n.__setitem__(0, ct.nan), "does not fit"),
        (lambda x, n: ct.maximum(n, 3_000_000_000), "does not fit"),
        (lambda x, n: n**-1, "negative power"),
        (lambda x, n: ct.sum(x, axis=1.0), "an axis is an integer"),
        (lambda x, n: ct.zeros((2, 2.5)), "a shape holds integers"),
        (lambda x, n: ct.squeeze(x, axis=0), "length 1"),
        (lambda x, n: ct.argmax(x[:0]), "empty axis"),
        (lambda x, n: ct.reshape(x.T, -1, copy=False), "only as a copy"),
        (lambda x, n: ct.top_k(x, 1.5), "integers"),
        (lambda x, n: ct.jit("cpu"), "takes a function"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(ct.TraceError, match=message):
        run(mistake, X.copy(), N.copy())

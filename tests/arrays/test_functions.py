"""The functions that reduce, multiply, sort and rearrange give numpy's type, shape and value, for every type."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crosstie as ct
import crosstie.array_api as xp
from tests.support.arrays import FLOATS, INTEGERS, departure, edges, on_devices_and_types, ordinary, run
from tests.support.devices import on_devices

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def own(m):
    """Where to find a function that the standard lacks."""
    return np if m is np else ct


def descending_order(m, x):
    return (
        x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1] if m is np else m.argsort(x, descending=True)
    )


# x is (3, 4, 5) and ordinary, and e holds the edge values, twice over and shuffled.
OF_ANY_TYPE = {
    "extremes": lambda m, x, e: [m.max(x, axis=(0, 2), keepdims=True), m.min(x, axis=1), m.max(e), m.min(e)],
    "places": lambda m, x, e: [m.argmax(x, axis=1), m.argmin(x, keepdims=True), m.argmax(e), m.argmin(e)],
    "truths": lambda m, x, e: [m.any(x, axis=0), m.all(x[:0]), m.all(e), m.count_nonzero(x, axis=-1)],
    "sums": lambda m, x, e: [m.sum(x, axis=1), m.sum(x[:0], axis=0), m.prod(x, axis=-1), m.prod(x[:0], axis=0)],
    "running": lambda m, x, e: [m.cumulative_sum(x, axis=0, include_initial=True), m.cumulative_prod(x, axis=-1)],
    "sorting": lambda m, x, e: [m.sort(e), m.argsort(e, stable=True), m.sort(x, axis=0), descending_order(m, x)],
    "searching": lambda m, x, e: [
        m.searchsorted(m.sort(e), e),
        m.searchsorted(m.sort(e), x, side="right"),
        m.isin(e, x),
    ],
    "joins": lambda m, x, e: [
        m.concat([x, x[:1]]),
        m.stack([x, x], axis=-2),
        m.roll(x, (1, -7), axis=(0, 2)),
        m.diff(x),
    ],
    "repeats": lambda m, x, e: [m.tile(e, (2, 2)), m.repeat(x, 2, axis=1), m.repeat(x, np.array([0, 3, 1]), axis=0)],
    "triangles": lambda m, x, e: [
        m.tril(x, k=1),
        m.triu(x, k=-1),
        m.linalg.diagonal(x, offset=2),
        *m.meshgrid(e, x[0, 0]),
    ],
    "takes": lambda m, x, e: [
        m.take(e, m.argsort(e, stable=True)),
        m.take_along_axis(x, m.argsort(x, axis=1, stable=True), axis=1),
    ],
    "pads": lambda m, x, e: [own(m).pad(x, [(0, 1), (5, 0), (2, 7)], mode) for mode in ("constant", "reflect", "wrap")],
}
OF_NUMBERS = {
    "products": lambda m, x, e: [x @ x.mT, x[0, 0] @ x[1].T, m.vecdot(x, x[0], axis=-2), x[..., :0] @ x[0, :0]],
    "tensordot": lambda m, x, e: [m.tensordot(x, x[0]), m.tensordot(x, x, axes=([2, 0], [2, 0]))],
    "linalg": lambda m, x, e: [
        m.linalg.trace(x),
        m.linalg.outer(x[0, 0], x[1, 1]),
        m.linalg.cross(x[..., :3], x[0, 0, 2:]),
    ],
    "power": lambda m, x, e: [m.linalg.matrix_power(x[:, :2, :2], n) for n in (0, 1, 3)],
}
OF_INTEGERS = {"wrapping": lambda m, x, e: [m.sum(e), m.sum(e, dtype=e.dtype), m.cumulative_sum(e), e @ e]}
OF_FLOATS = {
    "averages": lambda m, x, e: [m.mean(x, axis=(0, 1)), m.var(x, axis=-1, correction=1), m.std(x), m.mean(e)],
    "norms": lambda m, x, e: [m.linalg.vector_norm(x, axis=-1, ord=order) for order in (0, 1, 2, 3, -np.inf)],
    "matrix norms": lambda m, x, e: [
        m.linalg.matrix_norm(x, ord=order, keepdims=True) for order in ("fro", -1, np.inf)
    ],
}


@on_devices_and_types()
def test_results_have_numpys_type_shape_and_value(device, dtype):
    rng = np.random.default_rng(0)
    x, e = ordinary(rng, (3, 4, 5), dtype), rng.permutation(np.tile(edges(dtype), 2))
    formulas = OF_ANY_TYPE | (OF_NUMBERS | (OF_INTEGERS if dtype in INTEGERS else OF_FLOATS) if dtype != "bool" else {})

    def compute(m, x, e):
        return {f"{name} {at}": each for name, formula in formulas.items() for at, each in enumerate(formula(m, x, e))}

    results = run(lambda *arrays: compute(xp, *arrays), device, *(xp.asarray(each, device=device) for each in (x, e)))
    problems = {name: departure(results[name], expected, 1.0) for name, expected in compute(np, x, e).items()}
    assert not {name: words for name, words in problems.items() if words}


@on_devices("reference", "cpu", slow=["cuda", "opencl", "vulkan", "openvino"])
def test_shapes_that_depend_on_values(device):
    x = np.array([[3, 0, np.nan], [0, 3, np.nan]], np.float32)
    ours = xp.asarray(x, device=device)

    def compute(m, x):
        return [*m.nonzero(x), *m.unique_all(x), *m.unique_counts(x), *m.unique_inverse(x), x[x > 0], x[x[:, 0] > 9]]

    for found, expected in zip(compute(xp, ours), compute(np, x), strict=True):
        assert (type(found), found.device) == (xp.Array, ours.device)
        np.testing.assert_array_equal(np.asarray(found), expected, strict=True)
    with pytest.raises(ct.TraceError, match="only outside ct.jit"):
        ct.jit(ct.nonzero, device)(ours)


@settings(max_examples=40)
@given(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3), st.booleans(), st.booleans(), st.data())
def test_einsum_is_numpys(terms, explicit, dots, data):
    rng, lengths = np.random.default_rng(1), {"a": 2, "b": 3, "c": 1, "d": 4}
    arrays = [
        ordinary(rng, [2][: dots and at != 1] + [lengths[each] for each in term], "int32")
        for at, term in enumerate(terms)
    ]
    kept = data.draw(st.permutations(sorted(set("".join(terms)))))[: data.draw(st.integers(0, 3))]
    equation = ", ".join("..." * dots + term for term in terms) + (
        f"->{''.join(kept)}{'...' * dots}" if explicit else ""
    )
    found = ct.einsum(equation, *(ct.asarray(each, device="reference") for each in arrays))
    np.testing.assert_array_equal(found, np.einsum(equation, *arrays))


@on_devices("reference", "cpu", slow=["cuda", "opencl", "vulkan", "openvino"])
def test_scatters_combine_repeated_ids(device):
    rng = np.random.default_rng(2)
    base, ids, values = ordinary(rng, (6, 3), "float32"), rng.integers(-1, 8, 21), ordinary(rng, (21, 3), "float32")
    rules = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

    def accumulate(base, ids, values):
        results = {kind: base.copy() for kind in rules}
        for kind, result in results.items():
            ct.scatter(result, ids, values, accumulate=kind)
        return results

    for kind, found in run(accumulate, device, base, ids, values).items():
        expected, inside = base.copy(), (ids >= 0) & (ids < 6)
        rules[kind].at(expected, ids[inside], values[inside])
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("count", [2, 50, 1500])
def test_of_repeated_indices_the_last_write_stays(count):
    ids, expected = np.random.default_rng(3).integers(-1, 2 if count == 2 else 40, count), np.zeros(40, np.int32)
    ids[-1], ours = ids[0], expected.copy()
    run(lambda x, ids: x.__setitem__(ids, ct.arange(count) + 1), "reference", ours, ids)
    expected[ids] = np.arange(count) + 1
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_decompositions_are_numpys(dtype):
    x = np.random.default_rng(4).normal(size=(2, 4, 4)).astype(dtype)
    x = x @ x.mT + np.eye(4, dtype=dtype)
    ours = xp.asarray(x, device="reference")
    names = ["cholesky", "det", "eigh", "eigvalsh", "inv", "matrix_rank", "pinv", "qr", "slogdet", "svd", "svdvals"]
    calls = {name: lambda m, x, name=name: getattr(m.linalg, name)(x) for name in names}
    calls["solve"] = lambda m, x: m.linalg.solve(x, x[0, 0])
    calls["others"] = lambda m, x: (m.linalg.matrix_norm(x, ord="nuc"), m.linalg.matrix_power(x, -2))
    for name, call in calls.items():
        found, expected = (each if isinstance(each, tuple) else (each,) for each in (call(xp, ours), call(np, x)))
        for part, wanted in zip(found, expected, strict=True):
            assert part.device is ours.device and not departure(part, wanted, 1.0), name


def test_methods_and_numpys_functions_take_an_array():
    x = ordinary(np.random.default_rng(5), (2, 3, 4), "float32")

    def compute(x):
        methods = [x.sum(1), x.mean(), x.max(axis=0, keepdims=True), x.std(ddof=1), x.argmin(-1), x.cumsum(), x.prod(0)]
        methods += [x.transpose(), x.transpose(1, 0, 2), x.swapaxes(0, 2), x[:1].squeeze(), x.flatten(), x.clip(0, 1)]
        return [*methods, np.sum(x), np.mean(x, axis=0), np.var(x), np.exp(x), np.maximum(1, x), np.reshape(x, (6, 4))]

    for found, expected in zip(compute(ct.asarray(x, device="reference")), compute(x), strict=True):
        assert isinstance(found, ct.Tensor)
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.view(8), "x.reshape"),
        (lambda x: np.cbrt(x), "np.asarray"),
        (lambda x: np.sum(x, out=np.zeros(())), "takes no `out`"),
        (lambda x: x[ct.asarray([2], device="reference")], "index 2 is out of range"),
        (lambda x: x[np.array([True])], "does not fit shape"),
        (lambda x: ct.take(x, [0.5], axis=0), "must be integers"),
        (lambda x: ct.windows(x, [2]).__setitem__(..., 0), "overlap"),
        (lambda x: ct.einsum("ij,jk", x, x), "lengths 4 and 2"),
        (lambda x: ct.einsum("i->j", x[0]), "no operand has"),
        (lambda x: ct.pad(x, 1, "mirror"), "one of constant"),
        (lambda x: ct.repeat(x, [1, 2, 3], axis=0), "do not fit"),
        (lambda x: ct.scatter(x, [0], 1, accumulate="sum"), "one of add"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(ct.TraceError, match=message):
        mistake(ct.zeros((2, 4), device="reference"))


BEYOND_REACH = {
    "two axes": lambda x: x[[49_999], [49_999]],
    "from the end": lambda x: x.reshape(-1)[[-1]],
    "take": lambda x: ct.take(x.reshape(-1), [x.size - 1]),
    "along an axis": lambda x: ct.take_along_axis(x.reshape(2, -1), [[0], [-1]], 1),
    "gather": lambda x: ct.gather(x.reshape(-1), ct.asarray([x.size - 1], ct.i64, "cpu")),
    "scatter": lambda x: ct.scatter(x.reshape(-1), ct.asarray([x.size - 1], ct.i64, "cpu"), 1),
    "write": lambda x: x.__setitem__(([49_999], [49_999]), 1),
}


@pytest.mark.parametrize("name", BEYOND_REACH)
def test_a_place_past_what_i32_counts_is_refused(name):
    """The memory is never touched."""
    with pytest.raises(IndexError, match=r"reach under 2\*\*31 places"):
        BEYOND_REACH[name](ct.zeros((50_000, 50_000), ct.u8, "cpu"))


BY_ROWS = {
    "embed": lambda x, ids: ct.embed(ct.broadcast_to(x, (2**31 + 9, 2)), ids),
    "expert_linear": lambda x, ids: ct.expert_linear([[[1]]], ct.broadcast_to(x[:, None], (2**31 + 9, 2, 1)), ids),
    "rope": lambda x, ids: ct.rope([[[[1, 0]]]], ct.broadcast_to(x, (2**31 + 9, 1, 2)), ids),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_a_table_with_more_rows_than_i32_counts_takes_only_ids_that_i32_holds(name):
    run, x = ct.jit(BY_ROWS[name], "cpu", check=False), np.float32([3, 4])
    assert name in {node.op.name for node in run.plan(x, np.array([[5]])).graph.nodes}
    with pytest.raises(IndexError, match=r"reach under 2\*\*31 places"):
        run(x, ct.asarray([[2**31 + 5]], ct.i64, "cpu"))


def test_rows_and_slices_of_a_huge_array_are_within_reach():
    x = ct.zeros((50_000, 50_000), ct.u8, "cpu")
    x[0, 5], x[49_999, 49_999] = 3, 7
    assert (x[[-1]][0, -1].item(), x.reshape(-1)[:9][[5]].item()) == (7, 3)


def test_a_type_in_numpys_place_is_not_taken_for_keepdims():
    with pytest.raises(ct.Error, match="give a dtype by name"):
        ct.ones((2, 3), device="reference").sum(0, np.float32)

"""A padded program must give what a program for the exact shapes gives."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import crosstie as ct
from tests.plugins.onnx.models import InferenceSession, helper, parsed

# isort: split
from crosstie.plugins.onnx import InvalidInput, idioms, table, values
from crosstie.plugins.onnx.padding import running, varying
from crosstie.plugins.onnx.padding.calls import RULES
from crosstie.plugins.onnx.running import Runner

OUTPUT = running._output
LENGTHS = (5, 11, 9, 24, 3, 18, 4)
FEW_LENGTHS = (5, 12, 9)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "back": -1}
LISTS = {"at0": [0], "at1": [1], "at2": [2], "last": [-1], "far": [2**40], "before": [-(2**40)], "four": [4]}
PRELUDE = """
    shape = Shape(x) n = Gather(shape, one) ns = Unsqueeze(n, at0) steps = Range(zero, n, one)
    xt = Transpose<perm=[0, 2, 1]>(x) square = MatMul(x, xt)
"""


def model_of(body, opset=18, outputs="y"):
    """x has the shape [2, length, 4]."""
    rng = np.random.default_rng(0)
    weights = {name: np.array(value, np.int64) for name, value in (NUMBERS | LISTS).items()}
    weights |= {"w": rng.normal(size=(4, 4)), "b": rng.normal(size=4), "table": rng.normal(size=(2000, 4)), "half": 0.5}
    weights = {name: x if name in NUMBERS | LISTS else np.array(x, np.float32) for name, x in weights.items()}
    weights |= {"codes": rng.integers(0, 255, (4, 4), np.uint8), "nibbles": rng.integers(0, 255, (3, 1, 8), np.uint8)}
    prelude = PRELUDE if opset >= 13 else PRELUDE.replace("Unsqueeze(n, at0)", "Unsqueeze<axes=[0]>(n)")
    model = parsed(f"(float[batch, length, 4] x) => ({outputs}) {{ {prelude} {body} }}", opset, **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model.SerializeToString()


@pytest.fixture
def exact_runs(monkeypatch):
    """For each run that was not padded, its runner."""
    runners, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, *args: runners.append(self) or run(self, *args))
    return runners


@pytest.fixture(autouse=True)
def padding_repeats_the_last_entry(monkeypatch):
    """The steps that follow any output would rely on that."""

    def checked(traced, computed, member):
        true = OUTPUT(traced, computed, member)
        if isinstance(traced, varying.Padded) and computed is not None:
            whole = values.to_numpy(computed)
            assert_close(
                whole, np.pad(true, [(0, n - m) for n, m in zip(whole.shape, true.shape, strict=True)], "edge")
            )
        return true

    monkeypatch.setattr(running, "_output", checked)


def assert_close(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = found.astype(float), expected.astype(float)
    scale = max(abs(expected[np.isfinite(expected)]), default=0)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * scale)


def feeds_of(lengths, batch=2):
    rng = np.random.default_rng(1)
    return [{"x": rng.normal(size=(batch, length, 4)).astype(np.float32)} for length in lengths]


def compare(model, exact_runs, feeds=None):
    """Gives how many runs were not padded. The first never is."""
    padded, exact = (InferenceSession(model, "reference", strict=True, padding=each) for each in (True, False))
    for feed in feeds or feeds_of(LENGTHS):
        for found, expected in zip(padded.run(None, feed), exact.run(None, feed), strict=True):
            assert_close(found, expected)
    return exact_runs.count(padded._runner)


ATTENTION = "s = Mul(square, half) m = ReduceMax<keepdims=1>(xt, at1) a = Add(s, m) p = Softmax<axis=-1>(a)"
PADDED = [
    "a = Tanh(x) c = Add(a, b) y = Mul(c, x)",
    "a = ReduceSum(x, last) y = Sub(square, a)",
    "y = Cast<to=10>(x)",
    "y = CastLike(steps, x)",
    "y = Identity(shape)",
    "y = Identity(steps)",
    "y = Size(square)",
    "f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)",
    "y = LayerNormalization(x, b, b)",
    'y, "", "", z = com.microsoft.SkipLayerNormalization(x, x, b, b)',
    *(f"y = {op}<axis={axis}>(square)" for op in ("Softmax", "LogSoftmax") for axis in (0, 1, -1)),
    f"{ATTENTION} y = MatMul(p, x)",
    f"{ATTENTION} h = Cast<to=10>(p) v = Cast<to=10>(x) y = MatMul(h, v)",
    f"{ATTENTION} y = MatMul(xt, p)",
    f"{ATTENTION} bad = IsNaN(p) nil = Constant<value_float=0.0>() g = Where(bad, nil, p) y = MatMul(g, x)",
    "y = MatMul(xt, x)",
    "y = com.microsoft.FusedMatMul<alpha=0.5, transA=1>(x, x)",
    "y = com.microsoft.FusedMatMul<transB=1>(xt, xt)",
    "y = com.microsoft.FusedMatMul<transA=1, transB=1>(xt, x)",
    """i = ArgMax<axis=2>(x) s = Unsqueeze(b, at1)
    y = com.microsoft.GatherBlockQuantized<bits=8, block_size=16>(codes, i, s)""",
    "r = Gather(x, zero) y = Gemm<transB=1>(r, w, b)",
    "r = Gather(xt, zero) y = Gemm<transA=1>(r, w)",
    "q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, codes, z)",
    "q, s, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, codes, s, b, z)",
    "y = com.microsoft.DynamicQuantizeMatMul(x, codes, b)",
    "s = Slice(b, at1, far) y = com.microsoft.MatMulNBits<K=4, N=3, block_size=16>(x, nibbles, s)",
    "q = QuantizeLinear(x, half) y = DequantizeLinear(q, half)",
    *(f"y = Reduce{op}<keepdims=0>(square, at1)" for op in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare")),
    "y = ReduceMean(square)",
    "y = ReduceMean(x, at2)",
    "y = ArgMax<axis=1>(x)",
    "y = ArgMin<axis=-1, keepdims=0, select_last_index=1>(x)",
    *(f"y = CumSum<reverse={a}, exclusive={b}>(x, one)" for a in (0, 1) for b in (0, 1)),
    "y = Trilu(square, one)",
    "k = Sub(two, n) y = Trilu<upper=0>(square, k)",
    "to = Concat<axis=0>(at2, last, at2, at2) y = Reshape(x, to)",
    "to = Concat<axis=0>(at1, at0, last) r = Slice(x, at0, at1) y = Reshape(r, to)",
    "u = Unsqueeze(x, at1) y = Squeeze(u)",
    "r = Slice(x, at0, at1) y = Flatten<axis=2>(r)",
    "y = Flatten<axis=2>(x)",
    "to = Concat<axis=0>(at2, four, ns) y = Reshape(x, to)",
    "y = Reshape(square, last)",
    "r = Flatten<axis=2>(x) g = Gemm(r, w) y = Reshape(g, shape)",
    "y = Transpose(x)",
    "r = ReduceMax(x, at1) y = Expand(r, shape)",
    "to = Concat<axis=0>(ns, ns, four, four, four, four, four) y = ConstantOfShape<value=float[1]{3}>(to)",
    "r = ReduceMax(x, at1) to = Concat<axis=0>(at2, ns, at2) y = Tile(r, to)",
    "z, y = Split<axis=2, num_outputs=2>(x)",
    "y = Slice(table, at0, ns)",
    "e = Add(ns, four) y = Slice(table, ns, e)",
    "y = Slice(x, at1, far, at1)",
    "y = Slice(x, at0, last, at1)",
    "y = Slice(x, last, far, at1)",
    "y = Slice(x, at0, four, at1)",
    "y = Slice(x, last, before, at1, last)",
    "y = Slice(x, at0, far, at1, at2)",
    "y = Concat<axis=-1>(x, x)",
    "y = Concat<axis=1>(x, x)",
    "r = ReduceMax(x, at1) e = Slice(x, at0, far, at1, at2) y = Concat<axis=1>(e, r, x, e)",
    "r = ReduceMax(x, at1) y = Concat<axis=1>(r, x)",
    "r = ReduceMax(x, at1) y = Concat<axis=1>(x, r)",
    "y = Gather<axis=1>(x, zero)",
    "y = Gather<axis=1>(x, back)",
    "y = Gather(table, steps)",
    "i = Sub(back, steps) y = Gather<axis=1>(square, i)",
    "i = ArgMax<axis=1>(square) j = Sub(back, i) y = GatherElements<axis=1>(square, j)",
    "i = Unsqueeze(steps, at1) j = Sub(back, i) r = Gather(x, one) y = GatherND(r, j)",
    "a = Unsqueeze(steps, at1) c = Unsqueeze(steps, at0) below = Less(a, c) y = Where(below, square, half)",
]
NOT_PADDED = [
    "to = Concat<axis=0>(at1, at2, at1) y = Tile(x, to)",
    "y = ArgMax<axis=1, select_last_index=1>(x)",
    "y = ReduceProd(x, at1)",
    "y = ReduceLogSumExp(x, at1)",
    "y = MaxPool<kernel_shape=[2]>(xt)",
    "y, z = Split<axis=1, num_outputs=2>(x)",
    "o = ConstantOfShape<value=float[1]{1}>(ns) y = LayerNormalization(xt, o)",
    "z, y = LayerNormalization(x, b)",
    "y = NonZero(x)",
    """odd = Mod(n, two) c = Cast<to=9>(odd)
    y = If<then_branch=t () => (p) {p = Neg(x)}, else_branch=e () => (q) {q = Abs(x)}>(c)""",
    "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis=1>(s)",
]


@pytest.mark.parametrize("body", PADDED)
def test_a_padded_program_gives_the_exact_ones_results(body, exact_runs):
    assert compare(model_of(body), exact_runs) == 1


@pytest.mark.parametrize("body", NOT_PADDED)
def test_what_padding_would_change_is_not_padded(body, exact_runs):
    assert compare(model_of(body), exact_runs) == len(LENGTHS)


@pytest.mark.parametrize(
    "body",
    [
        "least = Constant<value_int=-9223372036854775807>() y = Trilu(square, least)",
        "small = Cast<to=22>(square) y = Trilu(small)",
        "small = Cast<to=17>(x) y = CumSum(small, one)",
        "positive = Greater(x, half) y = ReduceSum(positive, at1)",
        f"{ATTENTION} h = Cast<to=24, saturate=0>(p) f = Cast<to=1>(h) y = MatMul(f, x)",
        "y = Dropout(x, half)",
    ],
)
def test_rare_types_and_values_are_padded_rightly(body, exact_runs):
    assert compare(model_of(body, opset=24), exact_runs, feeds_of(FEW_LENGTHS)) == 1


def test_one_value_may_be_both_the_data_and_the_shape(exact_runs):
    assert compare(model_of("y = Expand(ns, ns)"), exact_runs, feeds_of([5, 4100])) == 1


def test_a_long_input_needs_no_long_tables(exact_runs, monkeypatch):
    sizes, chosen = [], varying.Members.chosen
    monkeypatch.setattr(varying.Members, "chosen", lambda self, each: sizes.append(each[0].size) or chosen(self, each))
    model = model_of("c = Concat<axis=1>(x, x) s = Slice(c, at0, last, at1) y = Softmax<axis=1>(s)")
    assert compare(model, exact_runs, feeds_of([5, 5000])) == 1
    assert set(sizes) == {1}


def test_the_mean_of_an_empty_batch_is_zero(exact_runs):
    assert compare(model_of("y = ReduceMean(x)"), exact_runs, feeds_of(FEW_LENGTHS, batch=0)) == 1


def test_a_softmax_of_integers_is_not_padded(exact_runs):
    assert compare(model_of("y = Softmax(steps)"), exact_runs, feeds_of(FEW_LENGTHS)) == len(FEW_LENGTHS)


TWELVE_ROWS = "e = Constant<value_ints=[12]>() rows = Slice(table, at0, e)"


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(n, last)",
        "y = ReduceMean(x, four)",
        "twice = Concat<axis=0>(at1, at1) y = ReduceMean(x, twice)",
        "odd = Mod(n, two) training = Cast<to=9>(odd) y = Dropout(x, half, training)",
        f'{TWELVE_ROWS} y = com.microsoft.DynamicQuantizeMatMul(x, codes, b, "", rows)',
        f"""{TWELVE_ROWS} s = Slice(b, at1, far) bias = Slice(rows, at1, far, at1) r = Gather(x, zero)
        y = com.microsoft.MatMulNBits<K=4, N=3, block_size=16>(r, nibbles, s, "", "", bias)""",
    ],
)
def test_a_wrong_run_fails_as_it_does_without_padding(body):
    """Some of these are right for the family's longest member, of 12."""
    messages = []
    for padding in (True, False):
        session = InferenceSession(model_of(body), "reference", padding=padding)
        for feed in feeds_of([5, 9]):
            with pytest.raises(ct.Error) as raised:
                session.run(None, feed)
            messages.append(repr(raised.value))
    assert messages[:2] == messages[2:]


@pytest.mark.parametrize("noise", ["RandomNormalLike<seed=1.0>(x)", "RandomUniform<seed=1.0, shape=[4]>()"])
def test_padding_does_not_change_the_numbers_that_a_seed_gives(noise):
    model = model_of(f"y = Tanh(x) z = {noise}", outputs="y, z")
    padded, exact = (InferenceSession(model, "reference", padding=each) for each in (True, False))
    for feed in feeds_of(FEW_LENGTHS):
        for names in (["y"], ["z"]):
            assert_close(padded.run(names, feed)[0], exact.run(names, feed)[0])


@pytest.mark.parametrize("body", ["m = ReduceMax(x, at1) y = Equal(x, m)", "y = ArgMax<axis=1>(x)"])
def test_padding_that_is_rounded_up_is_not_the_largest(body, exact_runs, monkeypatch):
    def rounded_up(array, shape):
        whole = varying.padded_to(array, shape)
        whole[:, array.shape[1] :] += 1e-6
        return whole

    monkeypatch.setattr(running, "padded_to", rounded_up)
    monkeypatch.setattr(running, "_output", OUTPUT)
    assert compare(model_of(body), exact_runs, [{"x": np.ones((2, n, 4), np.float32)} for n in (5, 9)]) == 1


@pytest.mark.parametrize("error", [ct.PlanError, ct.OutOfMemory])
def test_a_device_that_cannot_run_the_padded_program_gets_the_exact_one(error, exact_runs, monkeypatch):
    call = ct.Jitted.__call__

    def refusing(self, *args):
        if isinstance(getattr(self.__wrapped__, "__self__", None), running._Program):
            raise error("refused")
        return call(self, *args)

    monkeypatch.setattr(ct.Jitted, "__call__", refusing)
    assert compare(model_of("y = Softmax<axis=1>(x)"), exact_runs, feeds_of(FEW_LENGTHS)) == len(FEW_LENGTHS)


def test_threads_share_a_family_and_may_change_their_results(exact_runs):
    model = model_of("y = Softmax<axis=1>(x)", outputs="y, steps, x, b")
    padded, exact = (InferenceSession(model, "reference", padding=each) for each in (True, False))
    feeds = feeds_of([9, 10, 11, 12])
    expected = [exact.run(None, feed) for feed in feeds]

    def check(at):
        for found, wanted in zip(padded.run(None, feeds[at]), expected[at], strict=True):
            assert_close(found, wanted)
            found[...] = 0

    padded.run(None, *feeds_of([5]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [0, 1, 2, 3] * 3))
    assert exact_runs.count(padded._runner) == 1


@pytest.mark.parametrize("axis", ["", "<axis=2>", "<axis=0>"])
def test_an_old_softmax_is_over_all_the_last_axes(axis, exact_runs):
    assert compare(model_of(f"y = Softmax{axis}(x)", opset=11), exact_runs) == 1


def test_each_rule_is_for_an_operator_or_an_idiom():
    ops = {name for name in RULES if table.find(*name.rpartition(".")[::2], 23)}
    assert set(RULES) - ops == {each.name for each in idioms._IDIOMS}


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("body", ["p = Softmax(s) y = MatMul(p, x)", "y = MatMul(xt, x)", "y = ReduceSum(x, at1)"])
def test_padding_does_not_spread_a_last_entry_that_is_not_finite(body, value, exact_runs):
    feeds = [{"x": np.ones((2, length, 4), np.float32)} for length in LENGTHS]
    for feed in feeds:
        feed["x"][0, -1, 0] = value
    scores = "to = Concat<axis=0>(at1, ns, ns) s = ConstantOfShape(to)"
    assert compare(model_of(f"{scores} {body}"), exact_runs, feeds) == 1


STEPS = [
    "{y} = Tanh({a})",
    "{y} = Add({a}, {b})",
    "{y} = Mul({a}, {b})",
    "{y} = Softmax<axis={axis}>({a})",
    "{y} = Transpose<perm=[0, 2, 1]>({a})",
    "{y} = MatMul({a}, {b})",
    "{y} = ReduceMean({a}, at{axis})",
    "{y} = ReduceMin({a}, at{axis})",
    "{y} = CumSum({a}, one)",
    "{y} = Trilu({a})",
    "{y}s = Shape({b}) {y} = Reshape({a}, {y}s)",
    "{y} = Concat<axis={axis}>({a}, {b})",
    "{y} = Slice({a}, at0, ns, at{axis})",
    "{y} = Slice({a}, last, before, at{axis}, last)",
    "{y} = Slice({a}, at0, far, at{axis}, at2)",
]


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_are_padded_rightly(seed, exact_runs):
    rng, names, body = random.Random(seed), ["x", "xt", "square"], ""
    while len(names) < 12:
        a, b, y = rng.choice(names[-4:]), rng.choice(names), f"v{len(names)}"
        longer = body + " " + rng.choice(STEPS).format(a=a, b=b, y=y, axis=rng.randrange(1, 3))
        session = InferenceSession(model_of(longer, outputs=y), "reference", padding=False)
        try:
            for length in (3, 4, 13):
                session.run(None, {"x": np.ones((2, length, 4), np.float32)})
        except InvalidInput:
            continue
        names, body = [*names, y], longer
    assert compare(model_of(body, outputs=", ".join(names[3:])), exact_runs) < len(LENGTHS)


def test_a_cache_and_its_mask_grow_together(exact_runs):
    model = parsed("""(float[1, past, 4] cache, float[1, new, 4] x, float[1, total] mask) => (y, present) {
        present = Concat<axis=1>(cache, x) keys = Transpose<perm=[0, 2, 1]>(present) s = MatMul(x, keys)
        m = Add(s, mask) p = Softmax(m) y = MatMul(p, present) }""").SerializeToString()
    rng = np.random.default_rng(0)
    shapes = [
        {"cache": (1, past, 4), "x": (1, new, 4), "mask": (1, past + new)}
        for past, new in [(0, 3)] + [(n, 1) for n in range(3, 20)]
    ]
    feeds = [{name: rng.normal(size=shape).astype(np.float32) for name, shape in each.items()} for each in shapes]
    assert compare(model, exact_runs, feeds) == 2


def test_a_length_near_the_models_limit_runs_and_one_past_it_is_refused():
    session = InferenceSession(
        model_of("e = Constant<value_ints=[10]>() t = Slice(table, at0, e) p = Slice(t, at0, ns) y = Add(x, p)"),
        "reference",
    )
    for length in (4, 9, 10):
        assert session.run(None, {"x": np.zeros((2, length, 4), np.float32)})[0].shape == (2, length, 4)
    with pytest.raises(InvalidInput, match="do not broadcast"):
        session.run(None, {"x": np.zeros((2, 11, 4), np.float32)})


def test_an_index_into_the_padding_is_out_of_range():
    session = InferenceSession(model_of("i = Constant<value_int=9>() y = Gather<axis=1>(x, i)"), "reference")
    for length in (12, 10):
        session.run(None, {"x": np.zeros((2, length, 4), np.float32)})
    with pytest.raises(InvalidInput, match="out of range for an axis of length 9"):
        session.run(None, {"x": np.zeros((2, 9, 4), np.float32)})


def test_shapes_keep_the_program_that_they_first_had(exact_runs):
    session = InferenceSession(model_of("y = Softmax<axis=1>(x)"), "reference")
    for length in (5, 6, 5, 6, 5):
        session.run(None, {"x": np.zeros((2, length, 4), np.float32)})
    assert len(exact_runs) == 3


def test_padded_attention_is_still_one_kernel(monkeypatch):
    plans, compiled = [], Runner.compiled

    def watched(self, function):
        jitted = compiled(self, function)
        return lambda *args: plans.append(jitted.plan(*args)) or jitted(*args)

    monkeypatch.setattr(Runner, "compiled", watched)
    mask = "m = ReduceMax(xt, at1) s = Mul(square, half) a = Add(s, m) p = Softmax(a) y = MatMul(p, x)"
    session = InferenceSession(model_of(mask), "cpu")
    for length in (32, 30):
        session.run(None, {"x": np.ones((2, length, 4), np.float32)})
    assert [[node.op.name for node in plan.graph.nodes].count("attention") for plan in plans] == [1, 1]


def test_lengths_that_change_apart_are_not_padded(exact_runs):
    model = parsed("(float[1, n] a, float[1, m] b) => (y) { y = Concat<axis=1>(a, b) }").SerializeToString()
    lengths = [(3, 5), (4, 6), (9, 7), (5, 11)]
    feeds = [{"a": np.ones((1, n), np.float32), "b": np.zeros((1, m), np.float32)} for n, m in lengths]
    assert compare(model, exact_runs, feeds) == 3

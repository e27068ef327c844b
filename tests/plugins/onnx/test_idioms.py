"""Functions that exporters spell out become one step, and graphs that only look like them keep their meaning."""

import numpy as np
import pytest

from tests.plugins.onnx.models import InferenceSession, parsed

ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
rng = np.random.default_rng(0)
X = rng.normal(size=(2, 4, 4)).astype(np.float32)
NORM = """(float[2, 4, 4] x) => (float[2, 4, 4] y) {
    mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)
    more = Add(variance, epsilon)
    spread = Sqrt(more)
    normed = Div(centred, spread)
    scaled = Mul(row, normed)
    y = Add(scaled, other_row)
}"""
GELU = """(float[2, 4, 4] x) => (float[2, 4, 4] y) {
    a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)
}"""
ATTENTION = """(float[2, 4, 4] x, float[2, 4, 4] mask, float[2, 4, 4] v) => (float[2, 4, 4] y) {
    product = MatMul(x, x)
    scores = Add(product, mask)
    weights = Softmax<axis = -1>(scores)
    lost = IsNaN(weights)
    guarded = Where(lost, zero, weights)
    y = MatMul(guarded, v)
}"""
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "two": 2, "four": 4, "epsilon": 0.1}
WEIGHTS = {
    "row": X[0, 0],
    "other_row": X[0, 1],
    "column": X[1, :, :1],
    **{k: np.float32(v) for k, v in NUMBERS.items()},
}


def agreeing_ops(text, feed):
    """The ops of its plan, once its results are seen to be those of ONNX's reference, which joins no nodes."""
    model = parsed(text, 17, **{name: np.asarray(each) for name, each in WEIGHTS.items()})
    session = InferenceSession(model, "cpu")
    with np.errstate(invalid="ignore"):
        for found, expected in zip(session.run(None, feed), ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)
    return [node.op.name for plan in session.plans(feed) for node in plan.graph.nodes]


def test_a_spelled_norm_is_one_op():
    assert agreeing_ops(NORM, {"x": X}) == ["layer_norm"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[-1]>(x)", "[1]>(x)"),
        ("two", "four"),
        ("Mul(row,", "Mul(column,"),
        ("Add(scaled, other_row)", "Add(scaled, centred)"),
        ("variance, epsilon", "variance, squares"),
        ("4] y)", "4] y, float[2, 4, 1] mean)"),
    ],
)
def test_what_only_looks_like_a_norm_runs_as_written(old, new):
    assert "layer_norm" not in agreeing_ops(NORM.replace(old, new), {"x": X})


@pytest.mark.parametrize(("old", "new"), [("", ""), ("root", "two"), ("Mul(x, c)", "Mul(a, c)")])
def test_gelu_and_its_look_alikes(old, new):
    agreeing_ops(GELU.replace(old, new), {"x": X})


def test_a_number_that_the_caller_may_replace_is_not_assumed():
    agreeing_ops(GELU.replace("] x)", "] x, float half)"), {"x": X, "half": np.array(3, np.float32)})


def test_attention_with_a_guard_against_nan_is_fused_and_keeps_the_guard():
    mask, values = np.zeros_like(X), X.copy()
    mask[0, 0], mask[0, 1, 2], mask[1, 3, 0], values[1, 2, 1] = -np.inf, np.nan, np.inf, np.nan
    assert "attention" in agreeing_ops(ATTENTION, {"x": X, "mask": mask, "v": values})


@pytest.mark.parametrize("axis", ["value_int = 0", "value_int = -1", "value_ints = [2, 0]"])
def test_a_length_that_goes_into_a_shape(axis):
    text = f"""(float[2, 4, 4] x) => (int64[] y) {{
        axis = Constant<{axis}>() front = Constant<value_ints = [0]>()
        shape = Shape(x) length = Gather(shape, axis) y = Unsqueeze(length, front)
    }}"""
    assert not agreeing_ops(text, {"x": X})

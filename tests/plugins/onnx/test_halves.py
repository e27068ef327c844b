"""f16 keeps f32's range between operators of arithmetic, as it does on onnxruntime's CPU provider."""

import numpy as np

from tests.plugins.onnx.models import InferenceSession, distance, onnx, parsed
from tests.support.devices import on_devices

RNG = np.random.default_rng(0)
WEIGHTS = {"w": RNG.normal(0, 200, (8, 8)).astype(np.float16), "two": np.float16(2)}
NORM = """(float16[1, n, 8] x) => (float16[1, n, 8] y, float[1, n, 8] sums) {
    product = MatMul(x, w)
    total = Add(product, x)
    moved = Identity(total)
    same = Cast<to = 10>(moved)
    sums = Cast<to = 1>(same)
    squares = Pow(same, two)
    mean = ReduceMean<axes = [-1]>(squares)
    size = Sqrt(mean)
    normed = Div(total, size)
    y = Softmax<axis = 1>(normed)
}"""


@on_devices("reference", "cpu", slow=("cuda", "vulkan", "opencl", "openvino"))
def test_a_norm_of_numbers_past_the_largest_is_right_padded_or_not(device):
    session = InferenceSession(parsed(NORM, 17, **WEIGHTS), device, strict=True)
    for length in (9, 10):
        x = np.random.default_rng(length).normal(0, 200, (1, length, 8)).astype(np.float16)
        total = x.astype(np.float32) @ WEIGHTS["w"] + x
        shares = np.exp(total / np.sqrt(np.mean(total**2, -1, keepdims=True)))
        y, sums = session.run(None, {"x": x})
        assert abs(total).max() > np.finfo(np.float16).max and distance(sums, total) < 1e-5
        assert distance(y, (shares / shares.sum(1, keepdims=True)).astype(np.float16)) < 1e-3


def test_other_operators_and_the_outputs_get_the_rounded_number():
    model = parsed(
        """(float16[1] x, float16[1] little) => (less, same, whole, floor, joined) {
        less = Sub(x, little)
        same = Equal(less, x)
        whole = Cast<to = 6>(less)
        floor = Floor(less)
        joined = Concat<axis = 0>(less, x)
    }"""
    )
    found = InferenceSession(model, "reference").run(None, {"x": np.float16([3]), "little": np.float16([1e-4])})
    expected = np.float16([3]), np.array([True]), np.int32([3]), np.float16([3]), np.float16([3, 3])
    for ours, right in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, right, strict=True)


def test_it_keeps_its_range_and_type_from_one_program_to_the_next():
    model = parsed(
        """(float16[1] x, bool c) => (y, mean) {
        square = Mul(x, x)
        root = If(c) <then_branch = t() => (a) { a = Sqrt(square) }, else_branch = e() => (b) { b = Neg(square) }>
        y, mean = com.microsoft.SkipLayerNormalization(root, x, x, root)
    }"""
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    y, mean = InferenceSession(model, "reference").run(None, {"x": np.float16([1000]), "c": np.array(True)})
    np.testing.assert_array_equal(y, np.float16([1000]), strict=True)
    np.testing.assert_array_equal(mean, np.float32([2000]), strict=True)

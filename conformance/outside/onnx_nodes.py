"""ONNX's node tests on a device. The onnx package generates them."""

import functools
import warnings
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

import crosstie as ct
from crosstie.plugins.onnx import InferenceSession
from crosstie.plugins.onnx.backend import PreparedModel

AT_FAULT = {
    "test_bernoulli*": "it expects the random numbers of numpy's generator",
    "test_dft_inverse": "it expects its own rounding error, where the true value is 0",
    "test_dft_inverse_opset19": "it expects its own rounding error, where the true value is 0",
    "test_attention_4d_causal_fp16*": "it expects its own f16 rounding errors, with a tolerance below one step of f16",
    "test_logsoftmax_small_log_probability_*_expanded*": "its graph takes log(1 + tiny), which rounds to 0",
    "test_averagepool_3d_*_pad_is_1_ceil_mode_is_True": "it counts cells past the padding, unlike onnxruntime",
}
"""Tests that a right implementation need not pass, with the reason."""
_BFLOAT16_TOLERANCE = 2.0**-6
"""What ONNX's own runner allows that type."""


@functools.cache
def node_tests() -> Mapping[str, TestCase]:
    """By name, less the `test_` that each begins with."""
    with warnings.catch_warnings(action="ignore"):
        return {test.name.removeprefix("test_"): test for test in load_model_tests(kind="node")}


def op_of(test: TestCase) -> str:
    """The op that it tests. Many tests spell one out in several others."""
    assert test.model is not None
    ops = [node.op_type for node in test.model.graph.node if node.op_type != "Constant"] or ["Constant"]
    return ops[0] if len(ops) == 1 else "graphs"


def excuse_for(test: TestCase) -> str:
    return next((reason for names, reason in AT_FAULT.items() if fnmatch(test.name, names)), "")


def _value(item: Any) -> Any:
    if isinstance(item, list):
        return [_value(each) for each in item]
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def _difference(found: Any, expected: Any, test: TestCase) -> str:
    if isinstance(expected, list | tuple):
        if not isinstance(found, list | tuple) or len(found) != len(expected):
            return f"it does not give a sequence of {len(expected)}"
        return next(filter(None, (_difference(*pair, test) for pair in zip(found, expected, strict=True))), "")
    if expected is None or found is None:
        return "" if found is expected else "an optional value is wrongly empty or full"
    expected = np.asarray(expected)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"it gives {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    relative = max(test.rtol, _BFLOAT16_TOLERANCE) if expected.dtype.name == "bfloat16" else test.rtol
    right = np.isclose(found.astype(np.float64), expected.astype(np.float64), relative, test.atol, equal_nan=True)
    wrong = np.argwhere(~(found == expected if expected.dtype.kind in "biu" else right))
    return (
        f"{len(wrong)} of {found.size} differ; the first is {found[*wrong[0]]}, not {expected[*wrong[0]]}"
        if len(wrong)
        else ""
    )


def problem_with(test: TestCase, device: ct.Device, **options: Any) -> str:
    """How the results on the device depart from the test's. Empty if they do not. The options are `ct.jit`'s."""
    assert test.model is not None and test.data_sets is not None
    model = PreparedModel(InferenceSession(test.model, device, strict=True, **options))
    pairs = ((model.run(_value(list(inputs))), _value(list(outputs))) for inputs, outputs in test.data_sets)
    return next(filter(None, (_difference(found, expected, test) for found, expected in pairs)), "")

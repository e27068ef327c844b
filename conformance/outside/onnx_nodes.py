"""ONNX's node tests on a device. The onnx package generates them."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any, Literal

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

import crosstie as ct
from crosstie.plugins.onnx import Unsupported, backend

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


@dataclass(frozen=True)
class Outcome:
    test: str
    op: str
    status: Literal["pass", "refused", "excused", "fail"]
    reason: str = ""


@functools.cache
def node_tests() -> Sequence[TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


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


def judge(test: TestCase, device: ct.Device, strict: bool) -> Outcome:
    assert test.model is not None and test.data_sets is not None
    nodes = test.model.graph.node
    outcome = functools.partial(Outcome, test.name, nodes[0].op_type if len(nodes) == 1 else "several ops")
    try:
        model = backend.prepare(test.model, device.name, strict=strict)
        pairs = ((model.run(_value(list(inputs))), _value(list(outputs))) for inputs, outputs in test.data_sets)
        problem = next(filter(None, (_difference(found, expected, test) for found, expected in pairs)), "")
    except (Unsupported, ct.PlanError) as error:
        return outcome("refused", str(error))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if not problem:
        return outcome("pass")
    excuse = next((reason for names, reason in AT_FAULT.items() if fnmatch(test.name, names)), "")
    return outcome("excused", excuse) if excuse else outcome("fail", problem)


def outcomes(device: ct.Device, tests: Sequence[TestCase], strict: bool = True) -> Iterator[Outcome]:
    return (judge(test, device, strict) for test in tests)

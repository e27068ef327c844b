"""ONNX's own node tests: none gives a wrong result, and few are refused."""

import contextlib

import pytest

import crosstie as ct
from tests.support.devices import on_devices
from tests.support.effort import WHOLE

pytest.importorskip("onnx")
from crosstie.conformance.outside.onnx_nodes import excuse_for, node_tests, problem_with  # noqa: E402
from crosstie.plugins.onnx import Unsupported  # noqa: E402

pytestmark = pytest.mark.slow


@on_devices()
def test_node_tests(device):
    every = 1 if WHOLE or device == "reference" else 12 if device == "cpu" else 40
    tests, passed, wrong = sorted(node_tests().items())[::every], 0, {}
    for name, test in tests:
        with contextlib.suppress(Unsupported, ct.PlanError):
            problem = problem_with(test, ct.find_device(device))
            passed += not problem
            wrong |= {name: problem} if problem and not excuse_for(test) else {}
    assert not wrong
    assert passed >= (2000 if device in ("reference", "cpu") else 1800) / 2228 * len(tests)

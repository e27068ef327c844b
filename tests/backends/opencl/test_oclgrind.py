"""Oclgrind interprets the kernels, and reports stray accesses, data races and misuse of the interface."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.devices import require_device

pytestmark = pytest.mark.slow
QUICK_SUITE = ("-m", "crosstie", "conform", "--device", "opencl", "--quick", "--in-process")
LAYER_WITH_THE_SHAPES_OF_A_GPU = """
from dataclasses import replace
import numpy as np
import crosstie as ct
from crosstie.core.graph.dtypes import Q4_K
from tests.backends.generator.weights import random_weights

found = ct.find_device("opencl")
device = type(found)(1, found.handle, replace(found.generator.target, threads=64, software=False))
weights, norm = random_weights(Q4_K, 5, 256), ct.constant(np.ones(256, "f"))
layer = ct.jit(lambda x: ct.linear(ct.rms_norm(x, norm), weights), device, certified=False)
for rows in (1, 3, 65):
    np.asarray(layer(np.ones((rows, 256), "f")))
np.asarray(ct.jit(lambda x: x @ x.T, device, certified=False)(np.ones((65, 33), "f")))
np.asarray(ct.jit(lambda x: ct.top_k(x, 8)[0], device, certified=False)(np.ones(1100, "f")))
"""
WITHOUT_BARRIERS = """
import numpy as np
import crosstie as ct

device = ct.find_device("opencl")
device.generator.prelude += "\\n#undef BARRIER\\n#define BARRIER()\\n"
np.asarray(ct.jit(lambda x: ct.cumulative_sum(x), device, certified=False)(np.ones(100, "f")))
"""


def complaints(tmp_path, *arguments):
    require_device("opencl")
    if not shutil.which("oclgrind"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--check-api", "--log", log, sys.executable, *arguments]
    done = subprocess.run(command, env={**os.environ, "CROSSTIE_CACHE": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return log.read_text()


@pytest.mark.peer
def test_it_is_silent_on_the_quick_suite(tmp_path):
    """Interpreting all of it takes twenty minutes or more."""
    assert complaints(tmp_path, *QUICK_SUITE, "-k", "!65537") == ""


def test_it_is_silent_on_the_fused_kernels_and_integer_functions(tmp_path):
    assert complaints(tmp_path, *QUICK_SUITE, "-k", "rules !weights", "-k", "function/ dtype=i32") == ""


def test_it_is_silent_on_state_that_changes_in_place(tmp_path):
    assert complaints(tmp_path, *QUICK_SUITE, "-k", "store=1") == ""


def test_it_is_silent_on_the_shapes_of_a_gpu(tmp_path):
    assert complaints(tmp_path, "-c", LAYER_WITH_THE_SHAPES_OF_A_GPU) == ""


def test_it_sees_a_missing_barrier(tmp_path):
    assert "data race" in complaints(tmp_path, "-c", WITHOUT_BARRIERS)

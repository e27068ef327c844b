"""The cooperative-matrix product. It needs a device that has them, as a recent lavapipe does, and a recent glslang."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.vulkan import matrix_linear
from crosstie.core.graph.dtypes import Q4_K, Q6_K, QUANTISED_TYPES
from tests.backends.generator.weights import random_weights
from tests.backends.vulkan.devices import private_device
from tests.support.devices import require_feature

pytestmark = pytest.mark.slow


def agree(function, *shapes):
    device = private_device()
    lack = f"{device.info.description} with {device.info.compiler} has no cooperative matrices"
    require_feature("cooperative_matrix" in device.features, lack)
    arrays = [np.random.default_rng(0).normal(0, 1, shape).astype(np.float32) for shape in shapes]
    step = ct.jit(function, device, strict=True, certified=False)
    assert {node.kernel for node in step.plan(*arrays).graph.nodes if node.op.name == "linear"} == {"matrix"}
    for found, expected in zip(step(*arrays), ct.jit(function, "reference")(*arrays), strict=True):
        found, expected = np.asarray(found), np.asarray(expected)
        np.testing.assert_allclose(found, expected, atol=3e-3 * abs(expected).max())


@pytest.mark.parametrize("dtype", [ct.f16, *QUANTISED_TYPES], ids=str)
def test_every_weight_type_on_ragged_tiles(dtype):
    weight = random_weights(dtype, 133, 512)
    agree(lambda x, bias: [ct.linear(x[:, 1:], weight, bias)], (17, 513), (133,))


@pytest.mark.parametrize("index", range(len(matrix_linear.TILINGS)))
def test_every_tiling_carries_a_norm_a_gate_and_a_residual(monkeypatch, index):
    tilings = [matrix_linear.TILINGS[index]._replace(least_groups=0), matrix_linear.TILINGS[-1]]
    monkeypatch.setattr(matrix_linear, "TILINGS", tilings)
    types = [Q4_K, Q6_K, ct.f16] if index % 2 else [Q4_K] * 3
    gate, up, other = (random_weights(dtype, 136, 512, seed) for seed, dtype in enumerate(types))

    def step(x, norm, residual):
        h = ct.rms_norm(x, norm)
        return ct.silu(ct.linear(h, gate)) * ct.linear(h, up), residual + ct.linear(h, other)

    agree(step, (150, 512), (512,), (150, 136))

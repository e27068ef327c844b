"""The cooperative-matrix product. It needs a device that has them, as a recent lavapipe does, and a recent glslang."""

import re
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.vulkan import matrices, matrix_linear
from crosstie.core.graph.dtypes import Q4_K, Q6_K, QUANTISED_TYPES
from tests.backends.generator.weights import random_weights
from tests.backends.vulkan.devices import private_device
from tests.support.devices import require_feature

pytestmark = pytest.mark.slow


def agree(function, *shapes, **changes):
    device = private_device(**changes)
    lack = f"{device.info.description} with {device.info.compiler} has no cooperative matrices"
    require_feature("cooperative_matrix" in device.features, lack)
    arrays = [np.random.default_rng(0).normal(0, 1, shape).astype(np.float32) for shape in shapes]
    step = ct.jit(function, device, strict=True, certified=False)
    assert {node.kernel for node in step.plan(*arrays).graph.nodes if node.op.name not in ("map", "copy")} == {"matrix"}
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


@pytest.mark.parametrize(("dtype", "rows_of_x"), [(Q4_K, 1), (ct.f16, 3)], ids=str)
def test_experts_with_many_few_and_no_rows(dtype, rows_of_x):
    weights = random_weights(dtype, 70, 512, experts=5)
    ids = np.random.default_rng(0).choice([-1, 0, 2, 3, 9], (60, 3), p=[0.1, 0.5, 0.01, 0.2, 0.19])
    agree(lambda x: [ct.expert_linear(x, weights, ids)], (60, rows_of_x, 512))


@pytest.mark.parametrize("columns", [8, 16], ids=["Arc", "Xe2"])
def test_intels_tiles_when_built_from_square_ones(monkeypatch, columns):
    square, real = private_device().adapter.matrix_unit, matrices.with_matrices
    if not square or square[:3] != (8, 8, 8):
        pytest.skip("it needs lavapipe's tiles of 8 by 8 by 8")
    intels = square._replace(columns=columns, depth=16)
    blocks = f"#define ACROSS {columns // 8}\n" + Path(__file__).with_name("blocks.h").read_text()

    def in_blocks(source, _):
        source = source.replace("MATRIX(float, Accumulator)(0.0)", "no_sums()")
        source = re.sub(r"MATRIX\(\w+, (\w+)\)", r"Blocks\1", source)
        source = re.sub(r"coopMatLoad\((given|held)", r"LOAD_\1(\1", source)
        source = source.replace("coopMatMulAdd", "multiply_blocks").replace("coopMatStore", "STORE_blocks")
        return real(source, square).replace("#define BY_ROWS", f"{blocks}#define BY_ROWS")

    monkeypatch.setattr(matrices, "with_matrices", in_blocks)
    gate, up = (random_weights(ct.f16, 72, 96, seed) for seed in range(2))
    agree(lambda x: [ct.silu(ct.linear(x, gate)) * ct.linear(x, up)], (37, 96), matrix_unit=intels)

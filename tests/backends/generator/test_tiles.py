"""The tiled products and attention, which only GPUs are offered.

Every shape of tile runs on `cuda`, which is quick under its emulator, and has the instructions of NVIDIA's OpenCL.
Software drivers compile slowly, so they get the smallest.
"""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.generator import Generator, flash, matrix_prompt, tilings
from crosstie.core.graph.dtypes import Q4_K, Q8_0
from tests.backends.generator.weights import random_weights
from tests.backends.vulkan.devices import gpu_shaped_device
from tests.support.devices import require_device, require_feature
from tests.support.effort import WHOLE

pytestmark = pytest.mark.slow
TILED_OPS = "matmul", "contract", "linear", "attention", "paged_attention"


@pytest.fixture
def device(request, monkeypatch):
    """With the generator's kernels alone, and the launch shapes of a GPU."""
    found = require_device(request.param)
    if request.param == "opencl":
        return type(found)(1, found.handle, replace(found.generator.target, threads=256, software=False))
    if request.param == "vulkan":
        return gpu_shaped_device()
    target = found._variants.generator.target
    generator = Generator(found, replace(target, dialect=replace(target.dialect, matrices=True)))
    monkeypatch.setattr(found._variants, "generator", generator)
    monkeypatch.setattr(found._variants, "kernels", generator.kernels)
    monkeypatch.setattr(found, "rules", generator.rules)
    return found


def on(*names):
    return pytest.mark.parametrize("device", names, indirect=True)


def on_each(shapes, *drivers):
    """Each of these shapes on `cuda`, and the last on the other drivers."""
    runs = [("cuda", i) for i in range(len(shapes))]
    runs += [(name, i) for name in drivers for i in range(0 if WHOLE else len(shapes) - 1, len(shapes))]
    return pytest.mark.parametrize(("device", "index"), runs, indirect=["device"])


def sampled(function, index):
    """One of its results, since each takes a kernel of its own."""

    def one(*arrays):
        results = function(*arrays)
        return [results[index % len(results)]]

    return function if WHOLE else one


def require_matrices(device):
    tensor_cores = device.backend == "opencl" and device.generator.target.dialect.tensor_cores
    present = device.backend == "cuda" or tensor_cores or "cooperative_matrix" in getattr(device, "features", ())
    require_feature(present, f"{device.info.description} has no matrix hardware")


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def agree(device, kernel, function, *arrays, within=2e-5):
    step = ct.jit(function, device, strict=True, certified=False)
    nodes = step.plan(*arrays).graph.nodes
    assert {node.kernel for node in nodes if node.op.name in TILED_OPS} == {kernel}
    for found, expected in zip(step(*arrays), ct.jit(function, "reference")(*arrays), strict=True):
        found, expected = np.asarray(found), np.asarray(expected)
        allowed = max(within, np.finfo(expected.dtype).eps) * abs(expected).max()
        np.testing.assert_allclose(found, expected, atol=allowed)


def only(monkeypatch, tiling, parts):
    def choose(offered, counts, target):
        chosen = tiling.on(offered[0].unit) if offered[0].unit else tiling
        return tilings.Choice(chosen, -(-counts.depth // (parts * chosen.depth)) * chosen.depth)

    monkeypatch.setattr(tilings, "choose", choose)


def products(a, b, bias):
    """In whole runs each way round, and then with nothing aligned."""
    return ct.relu(a @ b + bias), (b.T @ a[0].T).astype(ct.f16), a[:, 1:, 1:] @ b[1:, 3:]


@on_each(tilings.FULL_PRECISION, "opencl", "vulkan")
def test_every_tiling_in_full_precision(device, monkeypatch, index):
    only(monkeypatch, tilings.FULL_PRECISION[index], parts=1 + index % 2)
    agree(device, "tiles", sampled(products, index), *normal((2, 136, 200), (200, 72), (72,)))


@on_each(tilings.ON_MATRICES, "vulkan")
def test_every_tiling_on_matrices(device, monkeypatch, index):
    require_matrices(device)
    only(monkeypatch, tilings.ON_MATRICES[index], parts=1 + index % 2)
    # A depth of 8 steps or more has a loop of its own.
    arrays = normal((2, 136, 520), (520, 72), (72,), dtype=np.float16)
    agree(device, "matrix_tiles", sampled(products, index), *arrays)


def convolutions(x, filters):
    channels_last = ct.moveaxis(ct.moveaxis(x, 1, -1).copy(), -1, 1)
    return ct.relu(ct.conv(x, filters[:, :8], stride=2, padding=1, groups=2)), ct.conv(channels_last, filters)


@on("cuda")
@pytest.mark.parametrize(("dtype", "kernel"), [(np.float32, "tiles"), (np.float16, "matrix_tiles")])
def test_windows_against_filters_in_f16(device, dtype, kernel):
    x, filters = normal((2, 16, 9, 11), (24, 16, 3, 3))
    agree(device, kernel, convolutions, x.astype(dtype), filters.astype(np.float16))


@on("cuda", "vulkan")
def test_a_depthwise_convolution_spells_out_its_taps(device):
    def depthwise(x, filters, bias):
        return [ct.relu(ct.conv(x, filters, bias, groups=16, stride=(2, 1)))]

    agree(device, "shallow", depthwise, *normal((2, 16, 70, 40), (16, 1, 3, 5), (16,)))


@on("cuda")
@pytest.mark.parametrize("types", [(ct.f32, ct.bf16), (Q4_K, Q8_0)], ids=["floats", "quantised"])
def test_a_linear_carries_a_norm_and_a_gate_in_the_least_shared_memory(device, types):
    generator = device._variants.generator
    generator.target = replace(generator.target, shared_bytes=16 << 10, integer_dot=False)
    gate, up = (random_weights(dtype, 70, 256, seed) for seed, dtype in enumerate(types))

    def layer(x, norm):
        h = ct.rms_norm(x, norm)
        return [ct.silu(ct.linear(h, gate)) * ct.linear(h, up)]

    agree(device, "tiles", layer, *normal((67, 256), (256,)))


@on("cuda", "vulkan")
def test_bytes_less_their_zero_points_are_exact(device, monkeypatch):
    only(monkeypatch, tilings.FULL_PRECISION[2], parts=2)
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (2, 37, 301), np.uint8), ct.constant(rng.integers(-128, 128, (2, 301, 50)), ct.i8)

    def product(a):
        return ((a.astype(ct.i32) - a[..., :1]) @ (b.astype(ct.i32) - b[:, :1])).mT + 7

    step = ct.jit(product, device, strict=True, certified=False)
    assert "byte_tiles" in {node.kernel for node in step.plan(a).graph.nodes}
    np.testing.assert_array_equal(np.asarray(step(a)), np.asarray(ct.jit(product, "reference")(a)))


def attentions(q, k, v, mask):
    """The scores rise along the keys, and some queries see nothing."""
    hidden = ct.where(mask > 1, -np.inf, mask.astype(ct.f32) + ct.arange(mask.shape[1]) * 0.2)
    return (
        ct.attention(q, k, v),
        ct.attention(q[..., 1:], k[..., 1:], v[..., 3:], hidden, causal=True),
        ct.attention(q, k[:, :, :20], v[:, :, :20], causal=True, scale=2),
    )


def heads(dtype):
    return normal((1, 2, 70, 40), (1, 1, 150, 40), (1, 1, 150, 24), (70, 150), dtype=dtype)


@on_each(flash.FULL_PRECISION, "opencl", "vulkan")
def test_every_blocking_in_full_precision(device, monkeypatch, index):
    monkeypatch.setattr(flash, "FULL_PRECISION", flash.FULL_PRECISION[index : index + 1])
    agree(device, "flash", sampled(attentions, index), *heads(np.float32))


@on_each(flash.ON_MATRICES, "vulkan")
def test_every_blocking_on_matrices(device, monkeypatch, index):
    require_matrices(device)
    monkeypatch.setattr(flash, "ON_MATRICES", flash.ON_MATRICES[index : index + 1])
    agree(device, "matrix_flash", sampled(attentions, index), *heads(np.float16), within=1e-3)


def prompts(page, size, **options):
    """Three sequences: one deep in its context, one that starts, and one that is mostly padding."""
    pages = np.random.default_rng(0).permutation(3 * 256 // page).reshape(3, -1)
    positions = np.array([[200], [0], [70]]) + np.arange(45)
    positions[2, 3:] = -1
    q, keys, values = normal((3, 45, 6, size), *[(pages.size, page, 2, size)] * 2)
    keys *= np.linspace(0.5, 4, page)[:, None, None]
    caches = keys.astype(np.float16), values.astype(np.float16)
    return lambda *arrays: [ct.paged_attention(*arrays, pages, positions, **options)], q, *caches


@on_each(matrix_prompt.BLOCKINGS, "opencl", "vulkan")
def test_every_blocking_of_a_prompt(device, monkeypatch, index):
    require_matrices(device)
    monkeypatch.setattr(matrix_prompt, "BLOCKINGS", matrix_prompt.BLOCKINGS[index : index + 1])
    agree(device, "matrix", *prompts(64, 48), within=2e-3)


@on("cuda", "opencl", "vulkan")
@pytest.mark.parametrize(("page", "options"), [(8, {"window": 50}), (64, {"window": 150, "scale": -0.1})])
def test_a_prompt_sees_only_its_window(device, page, options):
    require_matrices(device)
    agree(device, "matrix", *prompts(page, 32, **options), within=2e-3)


@on("cuda", "opencl", "vulkan")
def test_a_prompts_row_keeps_its_bits_whatever_follows_it(device):
    """Prompts that start alike share those pages, whichever of them filled them."""
    require_matrices(device)
    q, keys, values = normal((1, 16, 1, 32), *[(1, 256, 1, 32)] * 2)
    caches = [ct.constant(each, ct.f16) for each in (keys * np.linspace(0.2, 3, 256)[:, None, None], values)]
    positions = 240 + np.arange(16)[None]
    step = ct.jit(lambda q: ct.paged_attention(q, *caches, [[0]], positions), device, certified=False)
    louder = np.concatenate([q[:, :4], 9 * q[:, 4:]], axis=1)
    assert "matrix" in {node.kernel for node in step.plan(q).graph.nodes}
    np.testing.assert_array_equal(np.array(step(q))[:, :4], np.array(step(louder))[:, :4])

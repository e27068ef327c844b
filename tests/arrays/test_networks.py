"""What networks need agrees with PyTorch, on the reference and through the decompositions of other devices."""

import numpy as np
import pytest

import crosstie as ct
from tests.support.arrays import WHOLE, run
from tests.support.devices import on_devices

torch = pytest.importorskip("torch")
F = torch.nn.functional
everywhere = on_devices("reference", slow=["cpu", "cuda", "opencl", "vulkan", "openvino"])


def agree(device, draw, count=30):
    """`draw` gives our function, PyTorch's and the shapes of their arguments."""
    for seed in range(count if device == "reference" or WHOLE else 3):
        rng = np.random.default_rng(seed)
        ours, theirs, shapes = draw(rng, seed)
        arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
        found, expected = run(ours, device, *arrays), theirs(*map(torch.from_numpy, arrays))
        for a, b in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, expected)), strict=True):
            assert a.shape == b.shape, f"seed {seed}"
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, err_msg=f"seed {seed}")


def each_axis(rng, rank, low, high):
    return tuple(map(int, rng.integers(low, high + 1, rank)))


@everywhere
@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions(device, transposed):
    def draw(rng, seed):
        rank, (groups, inputs, outputs) = seed % 3 + 1, each_axis(rng, 3, 1, 3)
        options = {"stride": each_axis(rng, rank, 1, 3), "padding": each_axis(rng, rank, 0, 2)}
        options |= {"dilation": each_axis(rng, rank, 1, 2), "groups": groups}
        if transposed:
            options["output_padding"] = tuple(int(rng.integers(step)) for step in options["stride"])
        weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        shapes = (
            (2, groups * inputs, *each_axis(rng, rank, 5, 8)),
            (*weight, *each_axis(rng, rank, 1, 3)),
            groups * outputs,
        )
        name = "conv_transpose" if transposed else "conv"
        ours, theirs = getattr(ct, name), getattr(F, f"{name}{rank}d")
        return lambda *a: ours(*a, **options), lambda *a: theirs(*a, **options), shapes

    agree(device, draw)


@everywhere
def test_pooling(device):
    def draw(rng, seed):
        rank = seed % 3 + 1
        size, gaps, padded = each_axis(rng, rank, 2, 3), each_axis(rng, rank, 1, 2), bool(seed % 2)
        options = {
            "stride": each_axis(rng, rank, 1, 3),
            "padding": each_axis(rng, rank, 0, 1),
            "ceil_mode": seed % 4 < 2,
        }

        def ours(x):
            largest = (pool(x, size, dilation=gaps, **options) for pool in (ct.max_pool, ct.argmax_pool))
            return *largest, ct.avg_pool(x, size, count_padding=padded, **options)

        def theirs(x):
            largest = getattr(F, f"max_pool{rank}d")(x, size, dilation=gaps, return_indices=True, **options)
            return *largest, getattr(F, f"avg_pool{rank}d")(x, size, count_include_pad=padded, **options)

        return ours, theirs, [(2, 2, *each_axis(rng, rank, 5, 9))]

    agree(device, draw)


@everywhere
def test_resizing(device):
    def draw(rng, seed):
        size = each_axis(rng, 2, 2, 11)
        modes = [("nearest", "nearest-exact", {}), ("area", "area", {})]
        for options in ({}, {"align_corners": True}, {"antialias": True}):
            modes += [("linear", "bilinear", options), ("cubic", "bicubic", options)]
        return (
            lambda x: tuple(ct.resize(x, size, mode, **options) for mode, _, options in modes),
            lambda x: tuple(F.interpolate(x, size, mode=mode, **options) for _, mode, options in modes),
            [(1, 2, *each_axis(rng, 2, 2, 9))],
        )

    agree(device, draw, 8)


@everywhere
def test_norms_and_attention_with_a_boolean_mask(device):
    def ours(x, w, b):
        norms = ct.layer_norm(x + 100, w, b), ct.group_norm(x, 2, w, b), ct.batch_norm(x, b, w * w, w, b, eps=0.1)
        attended = ct.attention(x, x + 1, x * 2, (x[0, 0] > 0)[:, :1] | (x[0, 0, :, 1] > 0) | (ct.arange(3) == 0))
        return *norms, ct.log_softmax(x * 50, 1), ct.logsumexp(x, (0, 2)), ct.gelu(x, approximate="tanh"), attended

    def theirs(x, w, b):
        norms = F.layer_norm(x + 100, (6,), w, b), F.group_norm(x, 2, w, b), F.batch_norm(x, b, w * w, w, b, eps=0.1)
        mask = (x[0, 0] > 0)[:, :1] | (x[0, 0, :, 1] > 0) | (torch.arange(3) == 0)
        attended = F.scaled_dot_product_attention(x, x + 1, x * 2, mask)
        return *norms, F.log_softmax(x * 50, 1), x.logsumexp((0, 2)), F.gelu(x, approximate="tanh"), attended

    agree(device, lambda rng, seed: (ours, theirs, [(2, 6, 3, 6), 6, 6]), 1)


def test_f64_is_never_computed_in_f32():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(1, 2, 4, 4)))
    ours = ct.asarray(x.numpy(), ct.f64, "reference")
    pairs = [
        (ct.softmax(ours), F.softmax(x, -1)),
        (ct.rms_norm(ours, eps=0.1), F.rms_norm(x, (4,), eps=0.1)),
        (ct.layer_norm(ours), F.layer_norm(x, (4,))),
        (ct.linear(ours, ours[0, 0], ours[0, 1, 0]), F.linear(x, x[0, 0], x[0, 1, 0])),
        (ct.attention(ours, ours, ours, causal=True), F.scaled_dot_product_attention(x, x, x, is_causal=True)),
        (ct.conv(ours, ours[..., :3, :3], padding="same"), F.conv2d(x, x[..., :3, :3], padding="same")),
        (ct.avg_pool(ours, 3), F.avg_pool2d(x, 3)),
        (ct.resize(ours, (5, 7), "cubic"), F.interpolate(x, (5, 7), mode="bicubic")),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-12, atol=1e-14)
    with pytest.raises(ct.TraceError, match="f64"):
        ct.rope(ours[0], np.ones((4, 2, 2)), [0, 1])

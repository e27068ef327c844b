"""Random numbers depend on the seed alone, and have the distributions that they claim."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.arrays.randomness import threefry
from crosstie.core.graph import expr
from tests.support.devices import on_devices

COUNT = 20_000


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((0, 0, 0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_hash_gives_its_authors_known_answers(words, expected):
    results = threefry(*(expr.const(word, ct.i32) for word in words))
    assert tuple(int(expr.evaluate(each)) % 2**32 for each in results) == expected


@on_devices("cpu", slow=["cuda", "opencl", "vulkan", "openvino"])
def test_every_device_draws_the_same_from_a_number_or_an_array(device):
    def draw(seed, device=None):
        return ct.random_uniform(seed, (3, 5), device=device), ct.random_integers(seed, 9, -5, 2**31, device=device)

    for found, expected in zip(ct.jit(draw, device)(np.array(-7)), draw(-7, "reference"), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [ct.bf16, ct.f16, ct.f32, ct.f64])
def test_floats_have_their_distribution(dtype):
    uniform, other, normal = (
        np.asarray(draw(seed, COUNT, dtype, "reference"), np.float64)
        for draw, seed in ((ct.random_uniform, 1), (ct.random_uniform, 1 + 2**32), (ct.random_normal, 1))
    )
    assert uniform.min() >= 0 and uniform.max() < 1
    assert abs(np.sort(uniform) - np.arange(COUNT) / COUNT).max() < 0.02
    assert abs(np.corrcoef([uniform, other, normal, np.roll(uniform, 1)]) - np.eye(4)).max() < 0.03
    np.testing.assert_allclose(np.quantile(normal, [0.02275, 0.5, 0.8413]), [-2, 0, 1], atol=0.06)


def test_integers_fill_their_range_evenly():
    counts = np.bincount(np.asarray(ct.random_integers(3, COUNT, -128, 128, ct.i8, "reference")).astype(int) + 128)
    assert len(counts) == 256 and counts.min() > 40 and counts.max() < 120
    with pytest.raises(ct.TraceError, match="cannot draw u8"):
        ct.random_integers(3, 1, 0, 257, ct.u8)

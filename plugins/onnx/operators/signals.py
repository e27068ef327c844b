"""Fourier transforms, as products with a matrix of waves. A complex number is a last axis of length 2."""

import functools
import math

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import supported
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, ints

_LONGEST = 2**13
"""The matrix grows with the square of the length."""


@functools.lru_cache(8)
def _waves(length: int, inputs: int, outputs: int, inverse: bool, dtype: ct.DType) -> Tensor:
    """[inputs, real or imaginary, outputs, real or imaginary]."""
    steps = np.outer(np.arange(inputs), np.arange(outputs)) % length
    angles = steps * (math.tau / length if inverse else -math.tau / length)
    # The sine of a rounded pi is not 0, and a model that takes a phase would see its sign.
    cos, sin = np.cos(angles), np.where(2 * steps == length, 0, np.sin(angles))
    waves = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1)
    return ct.constant(waves / length if inverse else waves, dtype)


def _transformed(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one."""
    supported(length <= _LONGEST, f"a transform of more than {_LONGEST} points")
    half = length // 2 + 1
    x = x[..., : half if inverse and onesided else length, :]
    waves = _waves(length, x.shape[-2], half if onesided and not inverse else length, inverse, x.dtype.compute)
    if inverse and onesided:
        # Each frequency stands for its mirror image too, unless it is that itself.
        x, waves = x * ct.where(ct.arange(x.shape[-2]) * 2 % length == 0, 1, 2)[:, None], waves[..., :1]
    return ct.tensordot(x, waves[:, : x.shape[-1]]).astype(x.dtype)


@operator("DFT", since=20)
def dft(
    x: Tensor, length: Known | None = None, axis: Known | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    along = -2 if axis is None else ints(axis)[0]
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    result = _transformed(
        ct.moveaxis(x, along, -2), usual if length is None else length.item(), bool(inverse), bool(onesided)
    )
    return ct.moveaxis(result, -2, along)


operator("DFT", until=19)(functools.partial(dft, axis=np.array(1)))


@operator("STFT")
def stft(
    x: Tensor, step: Known, window: Tensor | None = None, length: Known | None = None, *, onesided: int = 1
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x
    size = length.item() if length is not None else x.shape[1] if window is None else len(window)
    frames = ct.moveaxis(ct.windows(x.mT, [size], stride=step.item()), 1, -1)
    return _transformed(frames if window is None else frames * window[:, None], size, False, bool(onesided))


@operator("MelWeightMatrix")
def mel_weights(
    bins: Known, length: Known, rate: Known, low: Known, high: Known, *, output_datatype: int = 1
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, each corner at the frequency below it."""
    first, last = (2595 * math.log10(1 + each.item() / 700) for each in (low, high))
    hertz = 700 * (10 ** (np.linspace(first, last, bins.item() + 2, endpoint=False) / 2595) - 1)
    corners, places = (length.item() + 1) * hertz // rate.item(), np.arange(length.item() // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(
        places < peak, (places - left) / np.maximum(peak - left, 1), (right - places) / np.maximum(right - peak, 1)
    )
    return ct.constant(np.where(places == peak, 1, slopes.clip(0)), values.dtype_for(output_datatype))

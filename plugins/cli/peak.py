"""Measures the limits of a device, which `crosstie profile` compares each op with."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import crosstie as ct
from crosstie.core.contract.device import Device

_STREAMED_BYTES = 2**27
_PRODUCT_SIZE = 1024


class Peak(NamedTuple):
    """What a device reaches on a large map and a large f32 product, in a second."""

    bytes: float
    flops: float


def _best_seconds(device: Device, function: Callable[..., Any], shape: Sequence[int]) -> float:
    program, x = ct.jit(function, device=device), ct.asarray(np.ones(shape, np.float32), device=device)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        program(x)
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure_peak(device: Device) -> Peak:
    """The map's array is too large for a processor's caches."""
    nbytes = min(_STREAMED_BYTES, device.capabilities.max_allocation)
    streaming = _best_seconds(device, lambda x: x * 2, (nbytes // 4096, 1024))
    multiplying = _best_seconds(device, lambda x: x @ x, (_PRODUCT_SIZE, _PRODUCT_SIZE))
    return Peak(2 * nbytes / streaming, 2 * _PRODUCT_SIZE**3 / multiplying)

"""What work costs on a device, measured once and kept in the cache."""

import functools
import time
from collections.abc import Callable

import numpy as np

from crosstie.core import cache
from crosstie.core.contract.device import Device, Region
from crosstie.core.graph.dtypes import Q8_0
from crosstie.core.jit.jitted import Jitted
from crosstie.core.jit.settings import settings_for
from crosstie.core.ops.linear import linear
from crosstie.core.runtime.queues import call_device
from crosstie.core.tracing.constants import constant

_SIDE = 4096
_WEIGHT_BYTES = _SIDE * _SIDE // Q8_0.block * Q8_0.itemsize
_PROMPT_ROWS = 128
_REPEATS = 3
_MAX_DEVICES = 64
_MIN_OPERATIONS_PER_BYTE = 16
"""Below about 8 rows the host's memory is the limit, and no link is faster than that."""


def _best_seconds(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _product_seconds(device: Device, rows: int) -> float:
    block = np.concatenate([np.array([0.01], np.float16).view(np.uint8), np.arange(Q8_0.block, dtype=np.uint8)])
    weight = constant(np.tile(block, (_SIDE, _SIDE // Q8_0.block)), Q8_0)
    x = constant(np.ones((rows, _SIDE), np.float32))
    product = Jitted(lambda: linear(x, weight)[:1, :1], settings_for((device,), check=False), invariant=False)
    return _best_seconds(lambda: product.submit().result())


def _upload_seconds(device: Device) -> float:
    source, target = device.pinned(_WEIGHT_BYTES), Region(device.allocate(_WEIGHT_BYTES), 0, _WEIGHT_BYTES)

    def upload() -> None:
        device.upload(source, target)
        device.synchronize()

    return _best_seconds(upload)


def _remembered(device: Device, what: str, measure: Callable[[], float]) -> float:
    key = repr((what, device.name, device.info.description, device.info.driver, device.info.compiler))
    return float(cache.cached("costs", key, lambda: repr(measure()).encode()))


@functools.lru_cache(_MAX_DEVICES)
def weight_rate(device: Device) -> float:
    """The bytes of weights that the device multiplies by one row in a second."""
    return _remembered(device, "weights", lambda: _WEIGHT_BYTES / _product_seconds(device, 1))


@functools.lru_cache(_MAX_DEVICES)
def product_rate(device: Device) -> float:
    """The operations in a second of a product with many rows."""
    return _remembered(device, "products", lambda: 2 * _PROMPT_ROWS * _SIDE**2 / _product_seconds(device, _PROMPT_ROWS))


@functools.lru_cache(_MAX_DEVICES)
def upload_rate(device: Device) -> float:
    return _remembered(device, "uploads", lambda: _WEIGHT_BYTES / call_device(device, _upload_seconds, device))


def streaming_pays(host: Device, target: Device, nbytes: int, operations: float) -> bool:
    if operations < _MIN_OPERATIONS_PER_BYTE * nbytes:
        return False
    return nbytes / upload_rate(target) + operations / product_rate(target) < operations / product_rate(host)

"""What work costs on a device, measured in the first few processes that ask, and kept in the cache."""

import functools
import json
import os
import time
from collections.abc import Callable

import numpy as np

from crosstie.core import cache
from crosstie.core.contract.clocks import bytes_to_time
from crosstie.core.contract.device import Device, Region
from crosstie.core.graph.dtypes import Q8_0
from crosstie.core.jit.jitted import Jitted
from crosstie.core.jit.settings import settings_for
from crosstie.core.ops.linear import linear
from crosstie.core.ops.norms import rms_norm
from crosstie.core.runtime.queues import call_device
from crosstie.core.system import usable_cores
from crosstie.core.tracing.constants import constant
from crosstie.core.tracing.tensor import Tensor

_SIDE = 4096
_WEIGHT_BYTES = _SIDE * _SIDE // Q8_0.block * Q8_0.itemsize
_PROMPT_ROWS = 128
_REPEATS = 3
_MEASUREMENTS = 3
"""The best counts, since other work may have slowed one of them."""
_LONG_STEP = 0.02
"""In seconds. A device that takes this long is not held back by the cost of a call."""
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


def _product_seconds(device: Device, rows: int, layers: int = 1) -> float:
    """For each of so many layers, which have weights of their own."""
    block = np.concatenate([np.array([0.01], np.float16).view(np.uint8), np.arange(Q8_0.block, dtype=np.uint8)])
    weights = [constant(np.tile(block, (_SIDE, _SIDE // Q8_0.block)), Q8_0) for _ in range(layers)]
    start = constant(np.ones((rows, _SIDE), np.float32))

    def step() -> Tensor:
        x = linear(start, weights[0])
        for weight in weights[1:]:
            x = linear(rms_norm(x), weight)
        return x[:1, :1]

    product = Jitted(step, settings_for((device,), check=False), invariant=False)
    return _best_seconds(lambda: product.submit().result()) / layers


def _decoding_seconds(device: Device) -> float:
    """One matrix would stay in a large processor's caches, and take a GPU less time than the call does."""
    alone = _product_seconds(device, 1)
    layers = min(bytes_to_time(device) // _WEIGHT_BYTES, int(_LONG_STEP / alone))
    return _product_seconds(device, 1, layers) if layers > 1 else alone


def _upload_seconds(device: Device) -> float:
    source, target = device.pinned(_WEIGHT_BYTES), Region(device.allocate(_WEIGHT_BYTES), 0, _WEIGHT_BYTES)

    def upload() -> None:
        device.upload(source, target)
        device.synchronize()

    return _best_seconds(upload)


def _remembered(device: Device, what: str, measure: Callable[[], float]) -> float:
    threads = (os.environ.get("CROSSTIE_THREADS"), usable_cores()) if device.shares_host_memory else None
    key = repr((what, device.name, device.info.description, device.info.driver, device.info.compiler, threads))
    rates: list[float] = json.loads(cache.lookup("rates", key) or b"[]")
    if len(rates) < _MEASUREMENTS:
        rates.append(measure())
        cache.store("rates", key, json.dumps(rates).encode())
    return max(rates)


@functools.lru_cache(_MAX_DEVICES)
def weight_rate(device: Device) -> float:
    """The bytes of weights that the device multiplies by one row in a second."""
    return _remembered(device, "weights", lambda: _WEIGHT_BYTES / _decoding_seconds(device))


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

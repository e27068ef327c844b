"""A timeline's time, summed up by the op that the program asked for."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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


@dataclass
class Row:
    device: str
    op: str
    route: str
    seconds: float = 0.0
    launches: int = 0
    bytes: int = 0
    flops: int = 0
    kernels: dict[str, float] = field(default_factory=dict)
    """The seconds of each, named `op/variant`."""

    def share_of(self, peak: Peak) -> float:
        """Of whichever limit it comes nearer to."""
        return max(self.bytes / peak.bytes, self.flops / peak.flops) / self.seconds if self.seconds else 0.0


def ranked(trace: Mapping[str, Any]) -> list[Row]:
    events = trace["traceEvents"]
    lanes = {event["tid"]: str(event["args"]["name"]) for event in events if event["ph"] == "M"}
    rows: dict[tuple[str, str, str], Row] = {}
    for event in (each for each in events if each["ph"] == "X"):
        facts, seconds = event["args"], event["dur"] / 1e6
        device = lanes[event["tid"]]
        name = "inputs and waits" if device == "host" else facts.get("origin", event["name"])
        key = device, str(name), str(facts.get("route", ""))
        row = rows.setdefault(key, Row(*key))
        row.seconds += seconds
        row.launches += 1
        row.bytes += facts.get("bytes", 0)
        row.flops += facts.get("flops", 0)
        if "kernel" in facts:
            kernel = f"{facts.get('op', event['name'])}/{facts['kernel']}"
            row.kernels[kernel] = row.kernels.get(kernel, 0.0) + seconds
    return sorted(rows.values(), key=lambda row: -row.seconds)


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

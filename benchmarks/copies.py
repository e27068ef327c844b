#!/usr/bin/env python3
"""Time pitched f32 copies on a device: each kernel that it offers, the first being the one that a plan gets.

usage: copies.py DEVICE     e.g. copies.py cuda
A figure is microseconds a copy, for 200 copies in one executable, at the best of 7 launches.
"""

import sys
import time
from dataclasses import replace

import numpy as np

import crosstie as ct
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.device import Device, Partition, Region
from crosstie.core.graph import Node, Storage, View
from crosstie.core.ops import Copy

SHAPES = [(4, 524_288), (16, 524_288), (4, 24_576), (4096, 1024), (32_768, 64), (32_768, 4)]
COPIES, LAUNCHES = 200, 7


def microseconds(device: Device, node: Node, regions: dict[Storage, Region]) -> float:
    nodes = tuple(replace(node) for _ in range(COPIES))
    executable = device.compile(Partition(nodes, regions, frozenset(regions), frozenset(regions)))
    times = []
    for _ in range(LAUNCHES):
        start = time.perf_counter()
        executable.launch()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / COPIES * 1e6


def time_shape(device: Device, rows: int, width: int) -> str:
    """From dense rows into rows of twice the pitch."""
    source, wide = View.temporary((rows, width), ct.f32), View.temporary((rows, 2 * width), ct.f32)
    node = Node(Copy(), (source,), (wide._replace(shape=source.shape),), device=device)
    kernels = device.kernels(node)
    if isinstance(kernels, Refusal):
        return f"refused: {kernels.reason}"
    regions = {view.storage: Region(device.allocate(view.nbytes), 0, view.nbytes) for view in (source, wide)}
    device.upload(np.random.default_rng(0).integers(0, 256, source.nbytes, np.uint8), regions[source.storage])
    return "  ".join(f"{name} {microseconds(device, replace(node, kernel=name), regions):6.1f}" for name in kernels)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        chosen = ct.find_device(sys.argv[1])
        print(f"{chosen} ({chosen.info.description}), microseconds a copy")
        for shape in SHAPES:
            print("{:>6,} x {:<7,} ".format(*shape), time_shape(chosen, *shape), flush=True)
    except ct.Error as error:
        sys.exit(str(error))

"""What the runtime and the planner cost on the host: warm calls, planning large graphs, new shapes, and memory.

    python benchmarks/runtime.py [--device cpu] [calls] [planning] [shapes] [memory]

Times are this process's processor time, and the best of several runs.
"""

import argparse
import gc
import resource
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import crosstie as ct

WIDTH, HEADS = 64, 4


def best(work: Callable[[], object], number: int = 1, repeat: int = 3) -> float:
    """The seconds of one call, with the collector on as it is in use."""
    return min(timeit.repeat(work, gc.enable, time.process_time, repeat, number)) / number


def calls(device: ct.Device) -> None:
    x, on_host = ct.ones(64, device=device), np.ones(64, np.float32)
    run, scaled = ct.jit(lambda x: ct.tanh(x) * 2 + 1, device), ct.jit(lambda x, s: ct.softmax(x * s), device)
    state, scales = [x], iter(np.linspace(1, 2, 10**5).tolist())

    def chained() -> None:
        state[0] = run(state[0])

    cases = {
        "y = run(y)": chained,
        "a numpy argument": lambda: run(on_host),
        "a new float each time": lambda: scaled(x, next(scales)),
        "submit and wait": lambda: run.submit(on_host).result(),
        "eager x + x": lambda: x + x,
        "eager x[3] = 1.5": lambda: x.__setitem__(3, 1.5),
    }
    for name, call in cases.items():
        call()
        print(f"{name:28}{best(call, 1000, 9) * 1e6:8.1f} us")


def chain(x: ct.Tensor, w: ct.Tensor, nodes: int) -> Any:
    for _ in range(nodes // 4):
        x = ct.tanh(x @ w) * 2 + x
    return x


def outputs(x: ct.Tensor, w: ct.Tensor, nodes: int) -> Any:
    return [ct.tanh((x + n) @ w) * 2 for n in range(nodes // 4)]


def writes(x: ct.Tensor, w: ct.Tensor, nodes: int) -> Any:
    return ct.stack([x + n for n in range(nodes // 2)])


def planning(device: ct.Device) -> None:
    x = np.ones((8, 8), np.float32)
    for graph in (chain, outputs, writes):
        seconds = best(lambda graph=graph: ct.jit(graph, device).plan(x, x, 10_000), repeat=2)  # type: ignore[misc]
        print(f"{'10,000 nodes, ' + graph.__name__:28}{seconds:8.2f} s")


def encoder(layers: int) -> Callable[[ct.Tensor], ct.Tensor]:
    """A transformer spelled out as an importer would, in 29 nodes a layer."""
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> list[ct.Tensor]:
        return [ct.constant(rng.normal(0, 0.1, shape), ct.f32) for _ in range(6)]

    def norm(x: ct.Tensor) -> ct.Tensor:
        centred = x - ct.mean(x, -1, keepdims=True)
        return centred / ct.sqrt(ct.mean(centred * centred, -1, keepdims=True) + 1e-5)

    blocks = [(weights(WIDTH, WIDTH), weights(WIDTH)) for _ in range(layers)]

    def forward(x: ct.Tensor) -> ct.Tensor:
        for w, b in blocks:
            q, k, v = (ct.moveaxis((ct.linear(x, w[n]) + b[n]).reshape(-1, HEADS, 16), 0, 1) for n in range(3))
            mixed = ct.moveaxis(ct.softmax(q @ k.mT * 0.25) @ v, 0, 1).reshape(-1, WIDTH)
            x = norm(x + ct.linear(mixed, w[3]) + b[3])
            x = x + ct.linear(ct.silu(ct.linear(x, w[4]) + b[4]), w[5]) + b[5]
        return x

    return forward


def shapes(device: ct.Device) -> None:
    w = ct.constant(np.eye(WIDTH), ct.f32)
    for name, function in (("encoder", encoder(21)), ("chain", lambda x: chain(x, w, 600))):
        run, lengths = ct.jit(function, device), iter(range(17, 100, 2))

        def ready(run: ct.Jitted = run, lengths: Any = lengths) -> None:
            run.compile(np.ones((next(lengths), WIDTH), np.float32))

        ready()
        print(f"{'600 nodes, ' + name:28}{best(ready, repeat=15) * 1e3:8.1f} ms at a new shape")


def memory(device: ct.Device) -> None:
    run = ct.jit(lambda x: ct.sum(ct.tanh(x) * 2, axis=1), device)
    for rows in range(1, 3001):
        run(np.ones((rows, 16), np.float32))
        if rows % 1000 == 0:
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            mappings = len(Path("/proc/self/maps").read_text().splitlines())
            print(f"{f'after {rows:,} shapes':28}{resident / 1e6:8.1f} MB, {mappings} mappings")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, planning, shapes, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](ct.find_device(options.device))

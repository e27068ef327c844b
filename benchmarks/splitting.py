#!/usr/bin/env python3
"""Split models on a CUDA GPU: async against blocking copies, and a model under a memory budget.

usage: splitting.py MODELS [sync] [budget]     MODELS is a folder of files from random_gguf.py, named SHAPE-TYPE.gguf
"""

import gc
import os
import statistics
import sys
from pathlib import Path

import crosstie as ct
from crosstie.plugins.architectures.model import weight_bytes
from crosstie.plugins.generation import bench, load

SPLITS = [
    ("llama-135m-Q8_0", "cuda:0,cuda:1"),
    ("llama-135m-Q8_0", "cuda,vulkan"),
    ("llama-135m-Q8_0", "cuda,cpu"),
    ("llama-1b-Q4_0", "cuda:0,cuda:1"),
]
BUDGET = 6 * 10**9
ROUNDS = 5


def compare_sync(models):
    print("| Model | Devices | Decode, async | Decode, blocking | Ratio |\n|---|---|---|---|---|")
    for name, devices in SPLITS:
        engines = [load(models / f"{name}.gguf", devices, split=[1, 1], sync=sync) for sync in ("async", "blocking")]
        # The two take turns, so that a change in the machine's speed touches both.
        rounds = [[bench(engine, 0, 128, repeats=1)["tg"] for engine in engines] for _ in range(ROUNDS)]
        queued, blocking = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {devices} | {queued:,.0f} | {blocking:,.0f} | {queued / blocking:.2f} |", flush=True)


def compare_with_parts(models):
    path, (gpu, cpu) = models / "llama-8b-Q8_0.gguf", ct.find_devices("cuda,cpu")
    alone = {device: bench(load(path, device), 0, 16, repeats=3)["tg"] for device in (gpu, cpu)}
    gc.collect()  # an engine holds its memory until it is collected
    free = gpu.free_memory()
    engine = load(path, [gpu, cpu], budgets={gpu: BUDGET})
    rates, model = bench(engine, 512, 16, repeats=3), engine.session.model
    # A step reads every block and the output head, but one row of the embedding.
    parts = [*zip(model.blocks, engine.placement, strict=True), (model.output, engine.placement[-1])]
    total = sum(weight_bytes(part) for part, _ in parts)
    expected = sum(weight_bytes(part) / total / alone[device] for part, device in parts)
    print(f"alone: {alone[gpu]:.1f} tokens/s on {gpu}, {alone[cpu]:.2f} on {cpu}")
    print(
        f"{engine.placement.count(gpu)} of {len(model.blocks)} layers on {gpu}, in {free - gpu.free_memory():,} bytes"
    )
    print(f"a step takes {1e3 / rates['tg']:.1f} ms, and its parts {1e3 * expected:.1f} ms; pp512 {rates['pp']:,.0f}")
    if gpu not in engine.placement:
        sys.exit(f"{cpu} was ranked above {gpu}, though it decodes more slowly")


if __name__ == "__main__":
    chosen = {"sync": compare_sync, "budget": compare_with_parts}
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(chosen):
        sys.exit(__doc__)
    os.environ["CROSSTIE_CUDA_STREAMS"] = "2"
    for part in sys.argv[2:] or chosen:
        chosen[part](Path(sys.argv[1]))

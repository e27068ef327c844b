"""Times SmolLM2 and MiniLM on devices that take turns, in processor time, which suits drivers for the processor.

usage: two_devices.py DEVICE DEVICE...
"""

import sys
import time

import numpy as np

from crosstie.plugins.generation import load
from crosstie.plugins.onnx import InferenceSession, feeds, hub

ROUNDS, TOKENS, SENTENCE = 5, 16, 128


def decoding(device):
    engine = load("HuggingFaceTB/SmolLM2-135M-Instruct", device=device, quant="Q8_0", strict=True, check=False)
    engine.reuse = False
    return lambda: engine.generate([1], TOKENS, ignore_eos=True).ids


def embedding(device):
    session = InferenceSession(hub.locate("Xenova/all-MiniLM-L6-v2:onnx/model.onnx"), device, strict=True, check=False)
    feed = feeds.completed(session, {}, {"sequence_length": SENTENCE})
    return lambda: session.run(None, feed)[0]


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def main(devices):
    for title, make in ((f"SmolLM2 135M Q8_0, {TOKENS} tokens", decoding), (f"MiniLM, {SENTENCE} tokens", embedding)):
        runs = [make(device) for device in devices]
        results = [np.asarray(run()) for run in runs]
        times = np.min([[seconds(run) for run in runs] for _ in range(ROUNDS)], axis=0)
        for device, result, best in zip(devices, results, times, strict=True):
            gap = np.abs(result - results[0]).max()
            print(f"{title} on {device}: {1000 * best:,.0f} ms, {times[0] / best:.2f}x; results differ by {gap:.2g}")


if __name__ == "__main__":
    main(sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)

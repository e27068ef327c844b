"""200 sentences of mixed lengths through MiniLM, twice in one process. Run it again for warm caches on disk.

usage: onnx_first_pass.py [DEVICE]
"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download

from crosstie.plugins.onnx import InferenceSession

rng = np.random.default_rng(0)
sentences = [rng.integers(1000, 20000, (1, length)) for length in rng.integers(5, 65, 200)]
session = InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), *sys.argv[1:])


def one_pass():
    start, start_of_work = time.perf_counter(), time.process_time()
    for ids in sentences:
        session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return np.array([time.perf_counter() - start, time.process_time() - start_of_work])


first, second = one_pass(), one_pass()
print(f"{len({ids.size for ids in sentences})} lengths on {session.devices[0]}")
for clock, a, b in zip(("wall", "processor"), first, second, strict=True):
    print(f"{clock} time: first pass {a:.2f} s, second {b:.2f} s, ratio {a / b:.2f}")

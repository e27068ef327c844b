"""Tokens per second of OpenVINO GenAI's own pipeline. It brings its own OpenVINO, so give it an environment of its own.

usage: genai_decode.py MODEL.gguf THREADS TOKENS
"""

import os
import sys

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import numpy as np
import openvino
import openvino_genai

model, threads, tokens = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
pipeline = openvino_genai.LLMPipeline(model, "CPU", INFERENCE_NUM_THREADS=threads, ENABLE_CPU_PINNING=False)
prompt = openvino.Tensor(np.array([[1]], np.int64))
pipeline.generate(prompt, max_new_tokens=4, ignore_eos=True)
result = pipeline.generate(prompt, max_new_tokens=tokens + 1, ignore_eos=True)
print(1000 / result.perf_metrics.get_tpot().mean)

"""Decoding on OpenVINO beside llama.cpp, and how it slows with the context and with the cache's capacity.

    python benchmarks/openvino_decode.py smollm2-135m-Q8_0.gguf --llama-bench PATH [--genai PYTHON]

They take turns, and each figure is the best of its rounds.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from crosstie.plugins.generation import Engine, load


def peer_rate(options: argparse.Namespace) -> float:
    sizes = ["-t", str(options.threads), "-p", "0", "-n", str(options.tokens), "-r", "1"]
    output = subprocess.check_output(
        [options.llama_bench, "-m", options.model, *sizes, "-o", "json"], stderr=subprocess.DEVNULL
    )
    return float(json.loads(output)[0]["avg_ts"])


def genai_rate(options: argparse.Namespace) -> float:
    if not options.genai:
        return float("nan")
    script = Path(__file__).with_name("genai_decode.py")
    command = [options.genai, script, options.model, str(options.threads), str(options.tokens)]
    return float(subprocess.check_output(command).split()[-1])


def our_rate(engine: Engine, depth: int, tokens: int) -> float:
    prompt = [index % engine.vocabulary for index in range(depth + 1)]
    request = engine.submit(prompt, max_tokens=tokens + 1, ignore_eos=True)
    while not request.ids:
        engine.step()
    before, start = len(request.ids), time.perf_counter()
    while engine.busy:
        engine.step()
    return (len(request.ids) - before) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-bench", required=True, help="a native build")
    parser.add_argument("--genai", help="a Python that has openvino-genai, to time that too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--depth", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--capacities", type=int, nargs="+", default=[4096, 8192])
    options = parser.parse_args()
    os.environ["CROSSTIE_THREADS"] = str(options.threads)
    print(f"tokens/s\ncapacity  llama.cpp  GenAI  OpenVINO  ratio  after {options.depth}  slowdown")
    for capacity in options.capacities:
        engine = load(options.model, "openvino", ctx=capacity, strict=True, check=False)
        our_rate(engine, 0, 4)
        depths = 0, options.depth
        rounds = [
            (peer_rate(options), genai_rate(options), *(our_rate(engine, at, options.tokens) for at in depths))
            for _ in range(options.rounds)
        ]
        peer, genai, empty, deep = map(max, zip(*rounds, strict=True))
        print(
            f"{capacity:8}  {peer:9.1f}  {genai:5.1f}  {empty:8.1f}  {empty / peer:5.2f}"
            f"  {deep:10.1f}  {empty / deep:8.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

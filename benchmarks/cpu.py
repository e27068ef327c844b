"""The cpu device beside llama.cpp: speed, share of the memory's bandwidth, peak memory and time to the first token.

    python benchmarks/cpu.py MODEL.gguf... --peer llama.cpp/build/bin/llama-bench --threads 2

Build the peer on the same machine with -DGGML_NATIVE=ON. The two take turns, and each figure is the best round's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from crosstie.backends.cpu.compiler import Compiler, Symbol
from crosstie.backends.cpu.pool import Pool, Steps
from crosstie.backends.cpu.processor import Processor, thread_count
from crosstie.backends.cpu.steps import Step
from crosstie.core.contract.device import Buffer

CROSSTIE = (sys.executable, "-m", "crosstie")
CONTEXT = 4096
PIECE_BYTES, PIECES = 1 << 20, 1024
READ_PIECES = f"""
KERNEL(read_pieces, char *, void) {{
    vuint seen = {{0}};
    for (const char *line = *a + begin * {PIECE_BYTES}; line < *a + end * {PIECE_BYTES}; line += 64) {{
        __builtin_prefetch(line + 2048);
        UNROLL for (int i = 0; i < 64; i += sizeof seen) seen ^= LOAD(vuint, line + i);
    }}
    STORE(worker->scratch, seen);
}}
"""


def read_bandwidth(threads: int) -> float:
    """Bytes per second, over 1 GiB."""
    compiler = Compiler(Processor.detect().instructions(), 1)
    pool = Pool(threads, compiler, lambda nbytes: Buffer(nbytes, np.ones(nbytes, np.uint8)))
    memory = pool.allocate(PIECES * PIECE_BYTES)
    kernel = Symbol("read_pieces", '#include "vector.h"', READ_PIECES)
    steps = Steps(pool, [[Step(kernel, [memory.host_address], [], PIECES, memory.nbytes, 64)]], memory)
    return memory.nbytes / min(steps.profile()[0] for _ in range(10))


def output_of(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def first_token_seconds(model: Path) -> float:
    """From the start of the command to the first byte of its reply."""
    start = time.perf_counter()
    command = [*CROSSTIE, "run", str(model), "Why is the sky blue?", "-n", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        errors = process.communicate()[1]
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{errors.decode()}")
    return seconds


def measure(model: Path, options: argparse.Namespace) -> dict[str, Any]:
    shape = ("-p", options.prompt, "-n", options.tokens, "-d", options.depth, "-r", options.repeats)
    context = max(CONTEXT, options.depth + options.prompt + options.tokens + 2)
    ours, peers, bandwidths = [], [], []
    for _ in range(options.rounds):
        ours.append(output_of(*CROSSTIE, "bench", model, "--device", "cpu", "--ctx", context, *shape, "--json"))
        bandwidths.append(read_bandwidth(options.threads))
        if options.peer:
            peers += output_of(options.peer, "-m", model, "-t", options.threads, *shape, "-o", "json")
    record = {"model": model.name, "bandwidth": max(bandwidths), "weight_bytes": ours[0]["weight_bytes"]}
    for part, length in (("pp", "n_prompt"), ("tg", "n_gen")):
        record[part] = max(each[part] or 0 for each in ours)
        record[f"peer_{part}"] = max((each["avg_ts"] for each in peers if each[length]), default=0)
    record |= {"state_bytes": ours[0]["state_bytes"], "peak_bytes": max(each["peak_bytes"] for each in ours)}
    return record | {"first_token_seconds": min(first_token_seconds(model) for _ in range(3))}


def table_row(record: dict[str, Any]) -> str:
    cells = [record["model"]]
    for part in ("pp", "tg"):
        ours, peer = record[part], record[f"peer_{part}"]
        cells += [f"{ours:,.1f}" if ours else "-", f"{peer:,.1f} ({ours / peer:.2f}x)" if peer else "-"]
    read, beyond = record["tg"] * record["weight_bytes"], record["peak_bytes"] - record["weight_bytes"]
    cells.append(f"{read / 1e9:.1f} of {record['bandwidth'] / 1e9:.1f} ({read / record['bandwidth']:.0%})")
    cells.append(f"{record['peak_bytes'] / 1e6:,.0f} ({beyond / 1e6:+,.0f})")
    return f"| {' | '.join(cells)} | {record['first_token_seconds']:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files with a tokenizer")
    parser.add_argument("--peer", type=Path, help="llama-bench; without it only crosstie is measured")
    parser.add_argument("-t", "--threads", type=int, default=thread_count())
    parser.add_argument("-p", "--prompt", type=int, default=512)
    parser.add_argument("-n", "--tokens", type=int, default=128)
    parser.add_argument("-d", "--depth", type=int, default=0)
    parser.add_argument("-r", "--repeats", type=int, default=3, help="timed runs in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ["CROSSTIE_THREADS"] = str(options.threads)
    if options.json:
        print(json.dumps([measure(model, options) for model in options.models], indent=1))
        return
    processor = Processor.detect()
    print(f"{processor.name}, {processor.instructions().name}, {options.threads} threads, depth {options.depth}\n")
    print(
        f"| Model | pp{options.prompt} | llama.cpp | tg{options.tokens} | llama.cpp | Weights read, GB/s "
        "| Peak MB (beyond the weights) | First token, s |\n" + "|---" * 8 + "|"
    )
    for model in options.models:
        print(table_row(measure(model, options)), flush=True)


if __name__ == "__main__":
    main()

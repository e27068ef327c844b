#!/usr/bin/env python3
"""The GPU speed table: `crosstie bench` on files with random weights, beside llama.cpp's figures for an H100.

usage: gpu_speed.py MODELS [--warm] [--only WORD] [--peer DEVICE=LLAMA_BENCH]... [--out FILE.json]
MODELS is a folder of files from random_gguf.py, named SHAPE-TYPE.gguf. Missing ones are made.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from crosstie.plugins.architectures import build_model
from crosstie.plugins.architectures.model import weight_bytes
from crosstie.plugins.files import open_model

H100_BYTES_PER_SECOND = 3.0e12


class Row(NamedTuple):
    """The peer is llama.cpp 0c1e57098 on an H100 80GB HBM3, as `llama-bench -ngl 99 -fa 1`, unless --peer runs one."""

    device: str
    model: str
    peer_tg: float | None = None
    peer_pp: float | None = None
    depth: int = 0
    prompt: int = 512
    tokens: int = 128
    options: str = ""


ROWS = [
    Row("cuda", "llama-8b-Q4_0", 328, 10_284),
    Row("cuda", "llama-8b-Q4_K", 288, 9_224),
    Row("cuda", "llama-8b-Q4_K", 248, depth=8192, prompt=0),
    Row("cuda", "llama-8b-Q4_K", prompt=5120, tokens=0),
    Row("cuda", "llama-8b-Q4_K_M", 271, 10_049),
    Row("cuda", "llama-8b-Q8_0", 230, 10_120),
    Row("cuda", "llama-1b-F16", 704, 53_903),
    Row("cuda", "llama-1b-Q4_0", 995, 39_103),
    Row("cuda", "llama-135m-Q8_0", 907, 45_615),
    Row("cuda", "qwen35-9b-Q4_K", 240, 7_697),
    Row("cuda", "qwen35-0.8b-Q8_0", 554, 25_793),
    Row("vulkan", "llama-8b-Q4_0", 229, 10_193),
    Row("vulkan", "llama-8b-Q4_K", 208, 11_072),
    Row("vulkan", "llama-8b-Q4_K_M"),
    Row("vulkan", "qwen35-9b-Q4_K", 163, 8_162),
    Row("cuda", "llama-8b-Q4_K_M", 5_320, prompt=0, options="--parallel 128 --ctx 512"),
    Row("cuda", "llama-8b-Q4_K_M", 5_320, prompt=0, options="--parallel 128 --ctx 512 --throughput"),
    Row("cuda", "llama-8b-Q4_K_M", peer_pp=8_260, prompt=32_768, tokens=0),
    Row("cuda", "llama-8b-Q4_K_M", 174, depth=32_768, prompt=0),
    Row("cuda", "llama-8b-Q4_K_M", depth=32_768, prompt=0, options="--kv Q8_0"),
    Row("cuda", "qwen3moe-30b-Q4_K_M", 303, 9_855),
    Row("cuda", "qwen3moe-30b-Q4_K_M", 1_265, prompt=0, options="--parallel 32 --ctx 512"),
    Row("vulkan", "qwen3moe-30b-Q4_K_M"),
    Row("opencl", "llama-8b-Q4_0"),
    Row("opencl", "llama-8b-Q4_K"),
    Row("opencl", "llama-8b-Q4_K_M"),
]


def make_model(path):
    if not path.exists():
        shape, _, kind = path.stem.rpartition("-")
        subprocess.run([sys.executable, Path(__file__).with_name("random_gguf.py"), shape, kind, path], check=True)


def lengths(row):
    return ["-p", str(row.prompt), "-n", str(row.tokens), "-d", str(row.depth)]


def ours(row, path, repeats):
    options = ["--device", row.device, "--strict", "--no-check", "--json", "-r", str(repeats), *lengths(row)]
    options += row.options.split()
    return json.loads(subprocess.check_output([sys.executable, "-m", "crosstie", "bench", path, *options]))


def with_live_peer(row, path, program):
    command = [program, "-m", path, "-ngl", "99", "-fa", "1", "-o", "json", *lengths(row)]
    rates = {"peer_tg" if r["n_gen"] else "peer_pp": r["avg_ts"] for r in json.loads(subprocess.check_output(command))}
    return row._replace(**rates)


def measure(row, path):
    result, model = ours(row, path, repeats=3), build_model(open_model(path))
    limit = H100_BYTES_PER_SECOND / weight_bytes(model.blocks, model.norm, model.output)
    memory = result["peak_bytes"] / (result["weight_bytes"] + result["state_bytes"])
    kept = {name: result[name] for name in ("tg", "pp", "peak_bytes")}
    return row._asdict() | kept | {"limit": limit, "memory_ratio": memory}


def table_line(r):
    def rate(value):
        return f"{value:,.0f}" if value else ""

    note = f", depth {r['depth']:,}" if r["depth"] else ""
    note += f", prompt of {r['prompt']:,}" if r["prompt"] > 512 else ""
    note += f", `{r['options']}`" if r["options"] else ""
    lead = f"{r['tg'] / r['peer_tg']:.2f}x" if r["tg"] and r["peer_tg"] else ""
    share = f"{r['tg'] / r['limit']:.0%}" if r["tg"] and not (r["depth"] or r["options"] or "moe" in r["model"]) else ""
    memory = f"{r['peak_bytes'] / 1e9:.2f} GB ({r['memory_ratio']:.2f}x)"
    cells = [r["device"], r["model"] + note, rate(r["tg"]), rate(r["peer_tg"]), lead, share]
    return "| " + " | ".join([*cells, rate(r["pp"]), rate(r["peer_pp"]), memory]) + " |"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--warm", action="store_true", help="only make the files and compile, several at a time")
    parser.add_argument("--only", default="", help="only the rows whose device or model has this word")
    parser.add_argument("--peer", action="append", default=[], help="time this llama-bench for a device's rows")
    parser.add_argument("--out", type=Path, help="also write the results, for chart.py")
    args = parser.parse_args()
    peers = dict(each.split("=", 1) for each in args.peer)
    rows = [(row, args.models / f"{row.model}.gguf") for row in ROWS if args.only in f"{row.device} {row.model}"]
    args.models.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(make_model, {path for _, path in rows}))
        if args.warm:
            list(pool.map(lambda pair: ours(pair[0]._replace(tokens=min(pair[0].tokens, 4)), pair[1], 1), rows))
            return
    print("| Device | Model | Decode | llama.cpp | Lead | Of the limit | Prompt | llama.cpp | Device memory |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    results = []
    for row, path in rows:
        live = row.device in peers and not row.options
        results.append(measure(with_live_peer(row, path, peers[row.device]) if live else row, path))
        print(table_line(results[-1]), flush=True)
        if args.out:
            args.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()

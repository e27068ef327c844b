"""Perplexity by llama-perplexity's method: the text in separate windows, each scored on its second half.

usage: perplexity.py TEXT MODEL... [--device cpu] [--chunks 8] [--quant Q4_0] [--kv Q8_0] [--peer LLAMA_PERPLEXITY]
"""

import argparse
import re
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import crosstie as ct
from crosstie.plugins.generation import Engine, load


def of_second_halves(windows: Iterable[list[int]], logits_of: Callable[[list[int]], np.ndarray]) -> float:
    losses = []
    for ids in windows:
        half = len(ids) // 2
        for row, token in zip(logits_of(ids)[half:], ids[half + 1 :], strict=False):
            losses.append(np.log(np.exp(row - row.max()).sum(dtype=np.float64)) + row.max() - row[token])
    return float(np.exp(np.mean(losses)))


def perplexity(engine: Engine, text: str, chunks: int) -> float:
    if engine.tokenizer is None:
        raise ct.Error(f"{engine.file.source} has no tokenizer")
    ids, window = engine.tokenizer.encode(text), engine.context
    opening = engine.tokenizer.encode("")
    if len(ids) < chunks * window:
        raise ct.Error(f"{chunks} chunks need {chunks * window:,} tokens, but the text has {len(ids):,}")
    parts = (opening + ids[start + len(opening) : start + window] for start in range(0, chunks * window, window))
    return of_second_halves(parts, engine.logits)


def peer_perplexity(program: str, model: str, text: Path, window: int, chunks: int) -> float:
    command = [program, "-m", model, "-f", text, "-c", window, "-b", window, "--chunks", chunks, "--no-escape"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    found = re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    if not found:
        raise ct.Error(f"{program} gave no estimate:\n{done.stderr[-1000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device")
    parser.add_argument("--ctx", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--quant")
    parser.add_argument("--kv", default="F16")
    parser.add_argument("--peer")
    options = parser.parse_args()
    # Both programs must see the same bytes, so line ends are left as they are.
    text = options.text.read_bytes().decode()
    for model in options.models:
        engine = load(model, options.device, ctx=options.ctx, quant=options.quant, kv=options.kv)
        ours = perplexity(engine, text, options.chunks)
        line = f"{Path(model).name}: {ours:.4f}"
        if options.peer:
            theirs = peer_perplexity(options.peer, model, options.text, options.ctx, options.chunks)
            line += f", llama.cpp {theirs:.4f}, difference {ours / theirs - 1:+.2%}"
        print(line, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ct.Error, OSError, UnicodeDecodeError) as error:
        raise SystemExit(str(error)) from None

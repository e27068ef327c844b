"""Perplexity on each device beside PyTorch's in f32, for a machine that has no model with real weights.

usage: trained_perplexity.py DEVICE... [--steps 600]
It trains a small llama on the bytes of this project's source, and scores the manual. It fails on a difference of 1%.
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from perplexity import of_second_halves
from transformers import LlamaConfig, LlamaForCausalLM

from crosstie.plugins.generation import load

ROOT = Path(__file__).parents[1]
WINDOW, BATCH, SCORED_WINDOWS = 512, 16, 8
SIZES = dict(hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2)


def windows_of(pattern):
    text = b"".join(path.read_bytes() for path in sorted(ROOT.glob(pattern)))
    return torch.tensor(list(text[: len(text) // WINDOW * WINDOW])).reshape(-1, WINDOW)


def trained(steps):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=WINDOW, **SIZES)).to(device)
    windows, optimiser = windows_of("plugins/**/*.py").to(device), torch.optim.AdamW(model.parameters(), 5e-4)
    for _ in range(steps):
        ids = windows[torch.randint(len(windows), (BATCH,))]
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    # Only the weights are rounded, since `half` would also round the rotations' frequencies.
    for weight in model.cpu().parameters():
        weight.data = weight.data.half()
    return model


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    model, windows, differences = trained(args.steps), windows_of("docs/generation.md")[:SCORED_WINDOWS].tolist(), []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        model.float()
        expected = of_second_halves(windows, lambda ids: model(torch.tensor([ids])).logits[0].numpy())
        print(f"PyTorch: {expected:.4f}")
        for device, kv in itertools.product(args.devices, ("F16", "Q8_0")):
            with load(folder, device, kv=kv, check=False) as engine:
                for way, decoded in ("as a prompt", 0), ("decoded", WINDOW // 2):
                    found = of_second_halves(windows, partial(engine.logits, decode=decoded))
                    differences.append(found / expected - 1)
                    print(f"{device}, {kv} cache, {way}: {found:.4f} ({differences[-1]:+.3%})", flush=True)
    if not all(abs(each) < 0.01 for each in differences):
        sys.exit("a perplexity differs from PyTorch's by 1% or more")


if __name__ == "__main__":
    main()

"""Trains the tiny models in this folder, whose prediction heads are right often but not always.

usage: python tests/data/train_tiny.py [qwen35] [step35]      It needs torch, and takes two minutes on one core.
The text is made up by a seeded chain of words, so the models hold no outside data.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from crosstie.plugins.architectures.tiny import Sizes, random_tensors, tiny_settings, write_gguf

FOLDER = Path(__file__).parent
SHAPE = dict(width=64, inner=64, vocabulary=288, query_heads=2, key_heads=1, head_size=64, window=16, tied=True)
MODELS = {"qwen35": (Sizes(layers=3, **SHAPE), 1), "step35": (Sizes(layers=2, **SHAPE), 3)}
STEPS = {"qwen35": 200, "step35": 450}
"""Few enough that the heads still disagree with the trunk."""
BATCH, LENGTH, DEPTH = 12, 64, 3


def made_up_text(rng, count):
    """Each word picks among three successors, and which is likeliest depends on the word before it."""
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = sorted({"".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(400)})
    successors, chain = rng.integers(0, len(words), (len(words), 3)), [0, 1]
    for choice in rng.choice(3, count, p=[0.6, 0.25, 0.15]):
        chain.append(successors[chain[-1], (choice + chain[-2]) % 3] if rng.random() < 0.95 else rng.choice(len(words)))
    return " ".join(words[index] for index in chain)


class Network:
    def __init__(self, architecture, sizes, heads):
        self.sizes, self.heads, self.hybrid = sizes, heads, architecture == "qwen35"
        self.settings = tiny_settings(architecture, sizes, heads)
        tensors = random_tensors(architecture, sizes, heads, np.random.default_rng(0))
        fixed = ("ssm_a", "exp_probs_b.bias")
        self.w = {name: torch.tensor(x, requires_grad=not name.endswith(fixed)) for name, x in tensors.items()}

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], 1e-6)

    def attention(self, at, h, slides):
        s, length = self.sizes, h.shape[1]
        counts = {"q": s.query_heads, "k": s.key_heads, "v": s.key_heads}
        q, k, v = (self.linear(f"{at}attn_{n}", h).unflatten(-1, (c, -1)).transpose(1, 2) for n, c in counts.items())
        q, gate = q.chunk(2, -1) if self.hybrid else (q, self.linear(f"{at}attn_gate", h).mT[..., None])
        pairs = s.head_size // (8 if self.hybrid else 2 if slides else 4)
        base = self.settings["rope.freq_base_swa" if slides else "rope.freq_base"]
        angles = torch.arange(length)[:, None] * base ** (-torch.arange(pairs) / pairs)

        def rotated(x):
            a, b, rest = x.tensor_split((pairs, 2 * pairs), -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos(), rest], -1)

        distance = torch.arange(length)[:, None] - torch.arange(length)
        seen = (distance >= 0) & (distance < (s.window if slides else length))
        q, k = rotated(self.norm(f"{at}attn_q_norm", q)), rotated(self.norm(f"{at}attn_k_norm", k))
        y = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True) * gate.sigmoid()
        return self.linear(f"{at}attn_output", y.transpose(1, 2).flatten(2))

    def delta_net(self, at, h):
        """The recurrence in closed form: the corrections of all tokens solve one triangular system."""
        s, taps = self.sizes, self.w[f"{at}ssm_conv1d.weight"]
        mixed = F.conv1d(F.pad(self.linear(f"{at}attn_qkv", h).mT, (3, 0)), taps[:, None], groups=len(taps)).mT
        mixed = F.silu(mixed).unflatten(-1, (-1, s.head_size)).transpose(1, 2)
        q, k, v = mixed.tensor_split((s.key_heads, 2 * s.key_heads), 1)
        q, k = (F.normalize(x, dim=-1).repeat(1, s.query_heads // s.key_heads, 1, 1) for x in (q, k))
        beta = self.linear(f"{at}ssm_beta", h).sigmoid().mT[..., None]
        gate = self.w[f"{at}ssm_a"] * F.softplus(self.linear(f"{at}ssm_alpha", h) + self.w[f"{at}ssm_dt.bias"])
        total = gate.mT.cumsum(-1)
        decay = (total[..., None] - total[..., None, :]).tril().exp().tril()
        changes = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), beta * v, upper=False, unitriangular=True)
        y = self.norm(f"{at}ssm_norm", (decay * (q @ k.mT)) @ changes / s.head_size**0.5).transpose(1, 2).flatten(2)
        return self.linear(f"{at}ssm_out", y * F.silu(self.linear(f"{at}attn_gate", h)))

    def gated(self, at, suffix, h, kind):
        gate, up, down = (self.w[f"{at}ffn_{name}{suffix}.weight"] for name in ("gate", "up", "down"))
        limit = self.settings.get(f"swiglu_clamp_{kind}", [np.inf])[0]
        return (F.silu(h @ gate.mT).clamp(max=limit) * (h @ up.mT).clamp(-limit, limit)) @ down.mT

    def feed_forward(self, at, h):
        if f"{at}ffn_gate_inp.weight" not in self.w:
            return self.gated(at, "", h, "shexp")
        scores = self.linear(f"{at}ffn_gate_inp", h).sigmoid()
        ranked = scores + self.w[f"{at}exp_probs_b.bias"]
        weights = F.normalize(scores * (ranked >= ranked.topk(2).values[..., -1:]), p=1, dim=-1)
        routed = (self.gated(at, "_exps", h[:, None], "exp") * weights.mT[..., None]).sum(1)
        return routed * self.settings["expert_weights_scale"] + self.gated(at, "_shexp", h, "shexp")

    def block(self, index, x):
        at = f"blk.{index}."
        h, slides = self.norm(f"{at}attn_norm", x), not self.hybrid and index % 2 == 0
        x = x + (self.delta_net(at, h) if f"{at}ssm_a" in self.w else self.attention(at, h, slides))
        return x + self.feed_forward(at, self.norm(f"{at}{'post_attention' if self.hybrid else 'ffn'}_norm", x))

    def losses(self, tokens, targets):
        x = embedded = self.w["token_embd.weight"][tokens]
        for index in range(self.sizes.layers):
            x = self.block(index, x)
        normed = self.norm("output_norm", x)
        logits = [self.linear("token_embd", normed)]
        hidden = true_hidden = normed if self.hybrid else x
        for depth in range(DEPTH):
            index = self.sizes.layers + min(depth, self.heads - 1)
            at = f"blk.{index}.nextn."
            # In use, a head sees the trunk's states for past tokens and the heads' own for drafts.
            before = F.pad(torch.where(torch.rand(*tokens.shape, 1) < 0.5, hidden, true_hidden), (0, 0, 1, -1))
            both = torch.cat([self.norm(f"{at}enorm", embedded), self.norm(f"{at}hnorm", before)], -1)
            x = self.block(index, self.linear(f"{at}eh_proj", both))
            normed = self.norm(f"{at}shared_head_norm", x)
            logits.append(self.linear("token_embd" if self.hybrid else f"{at}shared_head_head", normed))
            hidden = normed if self.hybrid else x
        return [F.cross_entropy(each.flatten(0, 1), targets.flatten()) for each in logits]


def train(architecture, text, steps):
    torch.manual_seed(0)
    network, data = Network(architecture, *MODELS[architecture]), torch.tensor(list(text.encode()))
    optimiser = torch.optim.AdamW([each for each in network.w.values() if each.requires_grad], weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=steps, pct_start=0.1)
    for step in range(1, steps + 1):
        rows = data[torch.randint(len(data) - LENGTH - 1, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        losses = network.losses(rows[:, :-1], rows[:, 1:])
        optimiser.zero_grad()
        (losses[0] + sum(losses[1:]) / DEPTH).backward()
        torch.nn.utils.clip_grad_norm_(network.w.values(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 50 == 0:
            print(architecture, step, *(f"{loss.item():.3f}" for loss in losses), flush=True)
    tensors = {name: each.detach().numpy() for name, each in network.w.items()}
    write_gguf(FOLDER / f"tiny-{architecture}.gguf", architecture, network.settings, tensors, "F16", tokenizer=True)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    text = made_up_text(rng, 60_000)
    held_out = text[-20_000:].split()
    prompts = [" ".join(held_out[start : start + rng.integers(1, 6)]) for start in range(1, 2001, 20)]
    (FOLDER / "tiny-prompts.txt").write_text("\n".join(prompts) + "\n")
    for architecture in sys.argv[1:] or MODELS:
        train(architecture, text[:-20_000], STEPS[architecture])

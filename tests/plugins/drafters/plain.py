"""Dense qwen35 and step35, and their prediction heads, in float64 numpy.

It shares no code with crosstie and keeps no state: every call runs the whole sequence, one token at a time.
"""

import numpy as np

from tests.plugins.generation.models import contents


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


class Plain:
    def __init__(self, path):
        architecture, self.settings, tensors = contents(path)
        self.qwen, self.heads = architecture == "qwen35", self.settings["nextn_predict_layers"]
        self.layers = self.settings["block_count"] - self.heads
        self.w = {name.removesuffix(".weight"): values.astype(float) for name, values in tensors.items()}
        self.output = self.w.get("output", self.w["token_embd"])

    def norm(self, name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.w[name]

    def attention(self, index, h):
        at, size = f"blk.{index}.attn_", self.settings["attention.key_length"]
        slides = not self.qwen and self.settings["attention.sliding_window_pattern"][index]
        q = (h @ self.w[at + "q"].T).reshape(len(h), -1, 2 * size if self.qwen else size)
        k, v = ((h @ self.w[at + name].T).reshape(len(h), -1, size) for name in "kv")
        q, gate = (q[..., :size], q[..., size:]) if self.qwen else (q, (h @ self.w[at + "gate"].T)[..., None])
        q, k = self.norm(at + "q_norm", q), self.norm(at + "k_norm", k)
        half = size // (8 if self.qwen else 2 if slides else 4)
        base = self.settings["rope.freq_base_swa" if slides else "rope.freq_base"]
        turns = np.exp(1j * np.arange(len(h))[:, None, None] / base ** (np.arange(half) / half))
        for x in (q, k):
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns
            x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
        k, v = (np.repeat(x.astype(np.float16), q.shape[1] // k.shape[1], axis=1).astype(float) for x in (k, v))
        y = np.empty_like(q)
        for p in range(len(h)):
            seen = slice(max(p + 1 - self.settings["attention.sliding_window"], 0) if slides else 0, p + 1)
            weights = np.exp(np.einsum("hd,thd->th", q[p], k[seen]) / np.sqrt(size))
            y[p] = np.einsum("th,thd->hd", weights / weights.sum(0), v[seen])
        return (y * sigmoid(gate)).reshape(len(h), -1) @ self.w[at + "output"].T

    def delta_net(self, at, h):
        size, key_heads, heads = (
            self.settings[f"ssm.{key}"] for key in ("state_size", "group_count", "time_step_rank")
        )
        inputs, taps = np.pad(h @ self.w[at + "attn_qkv"].T, ((3, 0), (0, 0))), self.w[at + "ssm_conv1d"]
        states, y = np.zeros((heads, size, size)), np.empty((len(h), heads, size))
        for p, row in enumerate(h):
            mixed = silu((inputs[p : p + 4] * taps.T).sum(0)).reshape(-1, size)
            unit = mixed / np.sqrt((mixed**2).sum(-1, keepdims=True) + 1e-6)
            steps = np.logaddexp(0, self.w[at + "ssm_alpha"] @ row + self.w[at + "ssm_dt.bias"])
            decay, beta = np.exp(self.w[at + "ssm_a"] * steps), sigmoid(self.w[at + "ssm_beta"] @ row)
            for head, state in enumerate(states):
                q, k, v = unit[head % key_heads], unit[key_heads + head % key_heads], mixed[2 * key_heads + head]
                state *= decay[head]
                state += np.outer(beta[head] * (v - state @ k), k)
                y[p, head] = state @ q / np.sqrt(size)
        gated = self.norm(at + "ssm_norm", y).reshape(len(h), -1) * silu(h @ self.w[at + "attn_gate"].T)
        return gated @ self.w[at + "ssm_out"].T

    def feed_forward(self, index, h):
        at = f"blk.{index}."

        def gated(suffix, kind, expert=...):
            gate, up, down = (self.w[f"{at}ffn_{name}{suffix}"][expert] for name in ("gate", "up", "down"))
            limit = np.inf if self.qwen else self.settings[f"swiglu_clamp_{kind}"][index]
            return down @ (np.minimum(silu(gate @ h), limit) * np.clip(up @ h, -limit, limit))

        if at + "ffn_gate_inp" not in self.w:
            return gated("", "shexp")
        scores = sigmoid(self.w[at + "ffn_gate_inp"] @ h)
        chosen = np.argsort(scores + self.w[at + "exp_probs_b.bias"])[-2:]
        routed = sum(scores[expert] * gated("_exps", "exp", expert) for expert in chosen) / scores[chosen].sum()
        return routed * self.settings["expert_weights_scale"] + gated("_shexp", "shexp")

    def block(self, index, x):
        at = f"blk.{index}."
        h = self.norm(at + "attn_norm", x)
        x = x + (self.delta_net(at, h) if at + "ssm_a" in self.w else self.attention(index, h))
        h = self.norm(at + ("post_attention_norm" if self.qwen else "ffn_norm"), x)
        return x + [self.feed_forward(index, row) for row in h]

    def trunk(self, ids):
        x = self.w["token_embd"][ids]
        for index in range(self.layers):
            x = self.block(index, x)
        return x

    def logits(self, ids):
        return self.norm("output_norm", self.trunk(ids)) @ self.output.T

    def draft_logits(self, ids, depth):
        """The logits of each greedy draft after `ids`."""
        x, ids, logits = self.trunk(ids[:-1]), list(ids), []
        before = [np.zeros(x.shape[1]), *(self.norm("output_norm", x) if self.qwen else x)]
        for place in range(depth):
            index = self.layers + (0 if self.qwen else place)
            at = f"blk.{index}.nextn."
            both = [self.norm(at + "enorm", self.w["token_embd"][ids]), self.norm(at + "hnorm", np.array(before))]
            last = self.block(index, np.hstack(both) @ self.w[at + "eh_proj"].T)[-1]
            normed = self.norm(at + "shared_head_norm", last)
            logits.append(self.w.get(at + "shared_head_head", self.output) @ normed)
            ids.append(int(logits[-1].argmax()))
            before.append(normed if self.qwen else last)
        return np.array(logits)

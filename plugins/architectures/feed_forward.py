"""Gated feed-forward layers: dense ones, and mixtures of experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.model import Layer, Linear
from crosstie.plugins.architectures.weights import Weights

Gating = Callable[[Tensor, Tensor], Tensor]
"""Joins the results of the gate and of the up projection."""


def swiglu(gate: Tensor, up: Tensor, limit: float = 0.0) -> Tensor:
    return ct.minimum(ct.silu(gate), limit) * ct.clip(up, -limit, limit) if limit > 0 else ct.silu(gate) * up


@dataclass(frozen=True, eq=False)
class Dense:
    gate: Layer
    up: Layer
    down: Layer
    limit: float = 0.0
    gating: Gating | None = None
    """In place of SwiGLU and its limit."""

    def __call__(self, h: Tensor) -> Tensor:
        gate, up = self.gate(h), self.up(h)
        return self.down(self.gating(gate, up) if self.gating else swiglu(gate, up, self.limit))


@dataclass(frozen=True, eq=False)
class FusedDense:
    gate_and_up: Layer
    down: Layer

    def __call__(self, h: Tensor) -> Tensor:
        both = self.gate_and_up(h)
        inner = both.shape[-1] // 2
        return self.down(swiglu(both[..., :inner], both[..., inner:]))


@dataclass(frozen=True, eq=False)
class Router:
    scores: Layer
    chosen: int
    sigmoid: bool = False
    bias: Tensor | None = None
    """Affects which experts are chosen, but not their weights."""
    normalised: bool = True
    scale: float = 1.0

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the ids of each row's experts."""
        logits = self.scores(rows)
        if self.normalised and not self.sigmoid and self.bias is None:
            best, ids = ct.top_k(logits, self.chosen)
            weights = ct.softmax(best)
        else:
            scores = ct.sigmoid(logits) if self.sigmoid else ct.softmax(logits)
            _, ids = ct.top_k(scores if self.bias is None else scores + self.bias, self.chosen)
            weights = ct.take_along_axis(scores, ids)
            if self.normalised:
                weights = weights / (ct.sum(weights, axis=-1, keepdims=True) + 1e-20)
        return weights if self.scale == 1 else weights * self.scale, ids


@dataclass(frozen=True, eq=False)
class Experts:
    router: Router
    gate_and_up: Sequence[Tensor]
    """Two stacks of matrices, or one that has the gate's rows first."""
    down: Tensor
    limit: float = 0.0
    shared: Layer | None = None
    shared_gate: Layer | None = None
    gating: Gating | None = None
    """In place of SwiGLU and its limit."""
    biases: Sequence[Tensor] = ()
    """Those of gate, up and down, each with a row for each expert."""
    scales: Tensor | None = None
    """A factor for each expert's result."""

    def __call__(self, h: Tensor, routed_by: Tensor | None = None) -> Tensor:
        rows, inner = h.reshape(-1, h.shape[-1]), self.down.shape[-1]
        weights, ids = self.router(rows if routed_by is None else routed_by.reshape(rows.shape))
        products = [ct.expert_linear(rows[:, None], stack, ids) for stack in self.gate_and_up]
        gate, up = products[0][..., :inner], products[-1][..., -inner:]
        if self.biases:
            gate, up = gate + ct.embed(self.biases[0], ids), up + ct.embed(self.biases[1], ids)
        gated = self.gating(gate, up) if self.gating else swiglu(gate, up, self.limit)
        results = ct.expert_linear(gated, self.down, ids)
        if self.biases:
            results = results + ct.embed(self.biases[2], ids)
        if self.scales is not None:
            weights = weights * ct.gather(self.scales, ids)
        y = ct.sum(results * weights[..., None], axis=1)
        if self.shared:
            y = y + (self.shared(rows) * ct.sigmoid(self.shared_gate(rows)) if self.shared_gate else self.shared(rows))
        return y.reshape(h.shape)


def read_dense(w: Weights, suffix: str = "", limit: float = 0.0) -> Dense:
    inner = w.rows(f"ffn_up{suffix}")
    gate, up = (w.linear(f"ffn_{name}{suffix}", inner) for name in ("gate", "up"))
    return Dense(gate, up, w.linear(f"ffn_down{suffix}", w.width, inner), limit)


def read_fused(w: Weights) -> FusedDense:
    inner = w.rows("ffn_down", axis=1)
    return FusedDense(w.linear("ffn_up", 2 * inner), w.linear("ffn_down", w.width, inner))


def read_feed_forward(
    w: Weights, *, sigmoid: bool = False, normalised: bool = True, limit: float = 0.0, dense_limit: float = 0.0
) -> Dense | Experts:
    """Experts where the block has a router."""
    if not w.has("ffn_gate_inp"):
        return read_dense(w, limit=dense_limit)
    return read_experts(w, sigmoid=sigmoid, normalised=normalised, limit=limit, dense_limit=dense_limit)


def read_experts(
    w: Weights, *, sigmoid: bool = False, normalised: bool = True, limit: float = 0.0, dense_limit: float = 0.0
) -> Experts:
    """The flags are defaults that the file's settings override."""
    settings = w.file.metadata
    count, inner = settings.integer("expert_count", minimum=1), w.rows("ffn_down_exps", axis=2)
    gating = settings.integer("expert_gating_func", 0, maximum=2)
    router = Router(
        w.linear("ffn_gate_inp", count),
        settings.integer("expert_used_count", minimum=1, maximum=count),
        gating == 2 if gating else sigmoid,
        w.bias("exp_probs_b", count),
        settings.flag("expert_weights_norm", normalised),
        settings.number("expert_weights_scale", 1.0) or 1.0,
    )
    stacks = {"gate_up": 2 * inner} if w.has("ffn_gate_up_exps") else {"gate": inner, "up": inner}
    shared_gate = None
    if w.has("ffn_gate_inp_shexp"):
        shape = (1, w.width) if w.rows("ffn_gate_inp_shexp") == 1 else (w.width,)
        shared_gate = Linear(w.tensor("ffn_gate_inp_shexp", *shape).reshape(1, w.width))
    return Experts(
        router,
        [w.tensor(f"ffn_{name}_exps", count, rows, w.width) for name, rows in stacks.items()],
        w.tensor("ffn_down_exps", count, w.width, inner),
        limit,
        read_dense(w, "_shexp", dense_limit) if w.has("ffn_up_shexp") else None,
        shared_gate,
    )

"""The layers of hybrid language models, which carry a state of fixed size from one run to the next."""

from typing import Literal

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.table import MICROSOFT, operator


@operator("CausalConvWithState", domains=[MICROSOFT])
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: Literal[0] = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:
    kept = (weight.shape[2] - 1) * dilation
    history = ct.pad(x, [0, 0, (kept, 0)]) if past is None else ct.concat([past, x], 2)
    y = ct.conv(history, weight, bias, groups=len(weight), dilation=dilation)
    return (y if activation == "none" else ct.silu(y)).astype(x.dtype), history[..., x.shape[2] :]


@operator("LinearAttention", domains=[MICROSOFT])
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    beta: Tensor,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 0,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["gated_delta", "delta"] = "gated_delta",
) -> tuple[Tensor, Tensor]:
    """Whatever several heads share is repeated, so that each has a state of its own."""
    (batch, tokens, _), heads = q.shape, max(q_num_heads, kv_num_heads)
    key_size, size = q.shape[2] // q_num_heads, v.shape[2] // kv_num_heads

    def by_head(x: Tensor, count: int) -> Tensor:
        return ct.repeat(x.astype(ct.f32).reshape(batch, tokens, count, -1), heads // count, 2)

    gate = (
        ct.zeros((batch, tokens, heads, 1)) if decay is None or update_rule == "delta" else by_head(decay, kv_num_heads)
    )
    start = ct.zeros((batch, kv_num_heads, key_size, size)) if past is None else past.astype(ct.f32)
    y, states = ct.gated_delta(
        by_head(q, q_num_heads) * (scale * key_size**0.5 or 1.0),
        by_head(k, k.shape[2] // key_size),
        by_head(v, kv_num_heads),
        gate,
        by_head(beta, beta.shape[2])[..., 0],
        ct.repeat(start.mT, heads // kv_num_heads, 1)[:, None],
        slots=ct.arange(batch),
        rewind=ct.zeros(batch, ct.i32),
        counts=ct.full(batch, tokens, ct.i32),
    )
    present = states[:, 0, :: heads // kv_num_heads].mT
    return y.reshape(batch, tokens, -1).astype(q.dtype), present.astype((q if past is None else past).dtype)

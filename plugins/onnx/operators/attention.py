"""Attention and rotary positions: the standard's, and onnxruntime's."""

import math
from typing import Literal, Required, TypedDict, Unpack

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import require, supported
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.operators.quantised import integer_matmul_to_float
from crosstie.plugins.onnx.operators.shapes import pieces
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import Known, Value

_HIDDEN = -10000.0
"""What onnxruntime's masks add to a score, unless a node says otherwise."""


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _joined_heads(x: Tensor) -> Tensor:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _unpacked_heads(x: Tensor) -> list[Tensor]:
    """[batch, tokens, heads, parts, size] as that many of [batch, tokens, heads * size]."""
    require(x.ndim == 5, "without a key or a value, the last input must pack them in five axes")
    return [part.reshape(*x.shape[:2], -1) for part in ct.moveaxis(x, 3, 0)]


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else ct.concat([past, new], 2)


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    outputs: int,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: Literal[0] = 0,
    qk_matmul_output_mode: Literal[0] = 0,
) -> Value:
    """The common forms, as one op. The others run as ONNX defines them."""
    queries, new_keys = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads)
    keys, items = _after(past_keys, new_keys), _after(past_values, _split_heads(v, kv_num_heads))
    odd_mask = mask is not None and (mask.dtype.integer or mask.shape[-1] != keys.shape[2])
    if outputs > 3 or odd_mask or (is_causal and queries.shape[2] != new_keys.shape[2]):
        return NotImplemented
    result = ct.attention(queries, keys, items, mask, bool(is_causal), scale).astype(q.dtype)
    return result if q.ndim == 4 else _joined_heads(result), keys, items


def _hiding(mask: Tensor | None, bias: Tensor | None, length: int, hidden: float) -> Tensor | None:
    """What is added to the scores. The mask holds each sequence's length, or is 0 at the keys that it hides."""
    if mask is None:
        return bias
    supported(mask.ndim <= 3, "a mask of four axes")
    seen = ct.arange(length) < mask[:, None] if mask.ndim == 1 else mask > 0
    added = ct.where(seen[:, None, None] if seen.ndim == 2 else seen[:, None], 0.0, hidden)
    return added if bias is None else added + bias


@operator("MultiHeadAttention", domains=[MICROSOFT])
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _HIDDEN,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    supported(mask is None or len(mask) == len(q), "a mask of starts and ends")
    if k is None:
        q, k, v = _unpacked_heads(q)
    elif v is None:
        k, v = _unpacked_heads(k)
    if bias is not None:
        size = q.shape[2]
        q = q + bias[:size]
        k, v = (k + bias[size : 2 * size], v + bias[2 * size :]) if k.ndim == 3 else (k, v)
    keys, items = _after(past_keys, _split_heads(k, num_heads)), _after(past_values, _split_heads(v, num_heads))
    added = _hiding(mask, added, keys.shape[2], mask_filter_value)
    queries, earlier = _split_heads(q, num_heads), 0 if past_keys is None else past_keys.shape[2]
    # Otherwise onnxruntime lines up the first query with the first key, yet shows every key to the last query.
    lined_up = queries.shape[2] in (1, keys.shape[2] - earlier)
    supported(lined_up or not unidirectional, "unidirectional with unequal numbers of queries and new keys")
    result = ct.attention(queries, keys, items, added, bool(unidirectional), scale or None)
    return _joined_heads(result).astype(q.dtype), keys, items


class SelfAttention(TypedDict, total=False):
    num_heads: Required[int]
    do_rotary: Literal[0]
    past_present_share_buffer: Literal[0]
    mask_filter_value: float
    qkv_hidden_sizes: list[int]
    scale: float
    unidirectional: int


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    added: Tensor | None,
    outputs: int,
    settings: SelfAttention,
) -> Value:
    q, k, v = pieces(projected, settings.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3, 2)
    past_keys, past_values = (None, None) if past is None else past
    result, *present = multi_head_attention(
        q, k, v, None, mask, added, past_keys, past_values,
        num_heads=settings["num_heads"],
        mask_filter_value=settings.get("mask_filter_value", _HIDDEN),
        scale=settings.get("scale", 0.0),
        unidirectional=settings.get("unidirectional", 0),
    )  # fmt: skip
    return result if outputs == 1 else (result, ct.stack(present))


@operator("Attention", domains=[MICROSOFT])
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    added: Tensor | None = None,
    *,
    outputs: int,
    **settings: Unpack[SelfAttention],
) -> Value:
    projected = (x @ weights + (0 if bias is None else bias)).astype(x.dtype)
    return _self_attention(projected, mask, past, added, outputs, settings)


@operator("QAttention", domains=[MICROSOFT], converts=True)
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    outputs: int,
    **settings: Unpack[SelfAttention],
) -> Value:
    projected = integer_matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, None, outputs, settings)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int, run: Run) -> Tensor:
    """x is [batch, heads, tokens, size], and positions broadcast to [batch, tokens]."""
    run.check((positions >= 0) & (positions < len(cos)), f"a position is out of range for a table of {len(cos)}")
    positions = ct.broadcast_to(positions, (len(x), x.shape[2]))
    turned = ct.rope(x.swapaxes(1, 2), ct.stack([cos, sin], -1), positions, interleaved=bool(interleaved))
    return turned.swapaxes(1, 2).astype(x.dtype)


@operator("RotaryEmbedding", domains=[MICROSOFT])
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    run: Run,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Tensor:
    heads, pairs = _split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1])), rotary_embedding_dim // 2 or None
    positions = positions.reshape() + ct.arange(heads.shape[2]) if positions.size == 1 else positions
    turned = _rotated(heads, positions, cos[:, :pairs], sin[:, :pairs], interleaved, run)
    return turned if x.ndim == 4 else _joined_heads(turned)


@operator("GroupQueryAttention", domains=[MICROSOFT])
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_positions: Tensor,
    total_length: Known,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    added: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    run: Run,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    qk_output: Literal[0] = 0,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
) -> tuple[Tensor, ...]:
    """The new tokens end at each sequence's last position, unless they are its first, which are padded at the end."""
    if k is None or v is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = pieces(q, [num_heads * size, kv_num_heads * size, kv_num_heads * size], 2)
    q, k, v = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    tokens, last = q.shape[2], last_positions.reshape(-1, 1)
    length = max(total_length.item(), 0 if past_keys is None else past_keys.shape[2])
    run.check((last >= 0) & (last < length), f"seqlens_k is out of range for a cache of length {length}")
    positions = ct.arange(tokens) + ct.maximum(last + 1 - tokens, 0)
    if do_rotary and cos is not None and sin is not None:
        q, k = (
            _rotated(x, positions if position_ids is None else position_ids, cos, sin, rotary_interleaved, run)
            for x in (q, k)
        )
    keys, items = (_stored(past, new, positions, length) for past, new in ((past_keys, k), (past_values, v)))
    cells, own = ct.arange(length), positions[:, None, :, None]
    seen = (cells <= own) & (cells > own - local_window_size) if local_window_size > 0 else cells <= own
    mask = ct.where(seen, 0.0 if added is None else ct.pad(added, [0, 0, 0, (0, length - added.shape[3])]), -math.inf)
    if sinks is None and smooth_softmax == 1:
        sinks = ct.zeros(num_heads)
    return _joined_heads(_attended(q, keys, items, mask, scale, softcap, sinks)).astype(q.dtype), keys, items


def _attended(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
    """A cap squashes the scores. A head's sink is one more score, whose share of the attention goes to no value."""
    if not cap and sinks is None:
        return ct.attention(q, k, v, mask, scale=scale or None)
    grouped, length = (*k.shape[:2], -1), k.shape[2]
    scores = (q.reshape(*grouped, q.shape[3]) @ k.mT).reshape(*q.shape[:3], length) * (scale or q.shape[3] ** -0.5)
    scores = (cap * ct.tanh(scores / cap) if cap else scores) + mask
    if sinks is not None:
        scores = ct.concat([scores, ct.broadcast_to(sinks[:, None, None], (*q.shape[:3], 1))], -1)
    return (ct.softmax(scores)[..., :length].reshape(*grouped, length) @ v).reshape(*q.shape[:3], v.shape[3])


def _stored(past: Tensor | None, new: Tensor, positions: Tensor, length: int) -> Tensor:
    past = new[:, :, :0] if past is None else past
    cache = ct.pad(past, [0, 0, (0, length - past.shape[2]), 0])
    cache[ct.arange(len(new))[:, None], :, positions] = new.swapaxes(1, 2)
    return cache

"""Ops written in other PyTorch ops, where PyTorch has no such decomposition. One may return NotImplemented."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from crosstie.plugins.torch.table import Function, names_of

_rewrites: dict[str, Callable[..., Any]] = {}


def _rewrite(*names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        _rewrites.update(dict.fromkeys(names, function))
        return function

    return enter


def rewrite_for(op: Any) -> Callable[..., Any] | None:
    return _rewrites.get(names_of(op)[0])


@_rewrite("split_with_sizes.default")
def split_with_sizes(x: Any, lengths: Sequence[int], dim: int = 0) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [torch.ops.aten.slice(x, dim, start, stop) for start, stop in edges]


@_rewrite("split.Tensor")
def split(x: Any, length: int, dim: int = 0) -> list[Any]:
    count = max(int((x.shape[dim] + length - 1) // length), 1) if length else 1
    return split_with_sizes(x, [length] * (count - 1) + [x.shape[dim] - length * (count - 1)], dim)


@_rewrite("unbind.int")
def unbind(x: Any, dim: int = 0) -> list[Any]:
    return [x.select(dim, at) for at in range(x.shape[dim])]


@_rewrite("index_reduce.default")
def index_reduce(x: Any, dim: int, ids: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    along = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    return x.scatter_reduce(dim, ids.long().view(along).expand(source.shape), source, reduce, include_self=include_self)


@_rewrite("native_dropout.default")
def native_dropout(x: Any, p: float, train: bool | None) -> tuple[Any, Any]:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@_rewrite("_native_multi_head_attention.default")
def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """The fast path of `nn.MultiheadAttention`. The mask hides where it is not zero, and type 1 is one for each key."""
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in parts)
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask) == 0
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        shares = (scores if seen is None else scores.where(seen, -torch.inf)).softmax(-1)
        mixed, shares = shares @ v, shares.mean(1) if average else shares
    else:
        mixed, shares = functional.scaled_dot_product_attention(q, k, v, seen), query.new_empty(0)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shares


@_rewrite("_transformer_encoder_layer_fwd.default")
def encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        weight, bias, out_weight, out_bias = projections
        both = multi_head_attention(
            x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type
        )
        return both[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x

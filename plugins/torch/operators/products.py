"""Matrix products, distances and attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.operators.numbers import converted, widened
from crosstie.plugins.torch.operators.reductions import vector_norm
from crosstie.plugins.torch.table import Number, Out, operator


@operator("linear", when=lambda x, weight, bias=None: weight.ndim == 2 and x.is_floating_point())
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = ct.linear(x, weight) if weight.view.storage.constant else x @ weight.T
    return product if bias is None else product + bias


@operator("matmul", "mm.default", "bmm.default", "mv", "dot", "vdot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T) if b.ndim == 2 and b.dtype.floating else a @ b


@operator("addmm.default", "baddbmm.default", "addmv")
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """With a beta of 0, not even a NaN in x counts."""
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * converted(alpha, x.dtype)
    if beta == 0:
        return product
    return product + (x if beta == 1 else widened(x) * converted(beta, x.dtype))


@operator("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, **factors: Number) -> Tensor:
    terms = a.shape[0] * a.shape[2]
    return addmm(x, ct.swapaxes(a, 0, 1).reshape(a.shape[1], terms), b.reshape(terms, b.shape[2]), **factors)


def _rows_in_groups(x: Any, weights: Any, ends: Any = None, bias: Any = None, *_: Any, **options: Any) -> bool:
    return (x.ndim, weights.ndim) == (2, 3) and ends is not None and bias is None


@operator("_grouped_mm", "transformers.grouped_mm_fallback", when=_rows_in_groups)
def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor, bias: None = None, out_dtype: Any = None) -> Tensor:
    """Each run of rows meets its own matrix, as in a mixture of experts. Rows past the last run give zeros."""
    groups = ct.count_nonzero(ct.arange(len(x))[:, None] >= ends, 1, keepdims=True)
    products = ct.expert_linear(x[:, None], weights.mT, groups)[:, 0]
    return ct.where(groups < len(weights), products, 0)


@operator("linalg_solve_triangular", when=lambda a, b, unitriangular=False, **_: unitriangular)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool) -> Tensor:
    """With ones on the diagonal, as in the delta rule. Each turn joins the inverses of two blocks on the diagonal."""
    size = a.shape[-1]
    rows, columns = np.indices((size, size))
    inverse, block = ct.eye(size, dtype=a.dtype.compute), 1
    while block < size:
        joining = ((rows ^ columns) // block == 1) & (rows < columns if upper else rows > columns)
        inverse, block = inverse - inverse @ ct.where(joining, a, 0) @ inverse, 2 * block
    return inverse @ b if left else b @ inverse


@operator("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None, *, out: Out) -> Tensor:
    return vector_norm(a[..., None, :] - b[..., None, :, :], p, -1, out=out)


@operator("_pdist_forward")
def pdist(x: Tensor, p: float = 2, *, out: Out) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, -1, out=out)


def _without_dropout(q: Any, k: Any, v: Any, mask: Any = None, dropout: float = 0, *_: Any, **options: Any) -> bool:
    return bool(dropout == 0) and k.shape[:-1] == v.shape[:-1]


@operator("scaled_dot_product_attention", when=_without_dropout)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Out,
) -> Tensor:
    *batch, heads, tokens, _ = (1, *out.shape)
    length = k.shape[-2]

    def in_four_axes(x: Tensor, *last: int) -> Tensor:
        return ct.broadcast_to(x, (*batch, *last)).reshape(math.prod(batch), *last)

    if causal and tokens != length:
        # PyTorch lines the first query up with the first key, and we the last with the last.
        seen, causal = ct.arange(length) <= ct.arange(tokens)[:, None], False
        mask = seen if mask is None else ct.where(seen, mask, -math.inf if mask.dtype.floating else False)
    key_heads = k.shape[-3] if k.ndim > 2 else 1
    q = in_four_axes(q, heads, *q.shape[-2:])
    k, v = (in_four_axes(each, key_heads, *each.shape[-2:]) for each in (k, v))
    if mask is not None and len(batch) > 2:
        mask = in_four_axes(mask, heads, tokens, length)
    return ct.attention(q, k, v, mask, causal, scale)


def _dropout_at(place: int) -> Callable[..., bool]:
    return lambda *args, **options: len(args) <= place or bool(args[place] == 0)


def _square_without_dropout(
    q: Any, k: Any, v: Any, dropout: float = 0, causal: bool = False, *_: Any, **more: Any
) -> bool:
    """This one kernel lines the last query up with the last key."""
    return bool(dropout == 0) and (not causal or bool(q.shape[-2] == k.shape[-2]))


# Under autocast, attention arrives as the kernel that PyTorch chose. Their further results are for gradients.


@operator("_scaled_dot_product_flash_attention.default", when=_square_without_dropout)
@operator("_scaled_dot_product_flash_attention_for_cpu", when=_dropout_at(3))
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    causal: bool = False,
    debug: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    out: Out,
) -> Tensor:
    return attention(q, k, v, attn_mask, causal=causal, scale=scale, out=out)


@operator("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", when=_dropout_at(5))
def attention_with_bias(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    for_gradients: bool,
    dropout: float = 0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
    out: Out,
) -> Tensor:
    return attention(q, k, v, bias, causal=causal, scale=scale, out=out)

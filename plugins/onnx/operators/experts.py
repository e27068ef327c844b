"""Mixtures of experts, as onnxruntime's processor provider reads them."""

import math
from collections.abc import Callable
from typing import Literal, TypedDict, Unpack

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import supported
from crosstie.plugins.onnx.operators.blocks import unpacked
from crosstie.plugins.onnx.operators.quantised import dequantise
from crosstie.plugins.onnx.table import MICROSOFT, operator

Layer = Callable[[Tensor, Tensor], Tensor]
"""Takes rows [tokens, chosen or 1, inputs] through the experts that ids [tokens, chosen] names."""
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": ct.positive,
    "relu": ct.relu,
    "silu": ct.silu,
    "gelu": lambda x: ct.gelu(x, approximate="tanh"),
}


class Mixture(TypedDict, total=False):
    k: int
    normalize_routing_weights: int
    use_sparse_mixer: Literal[0]
    activation_type: Literal["identity", "relu", "silu", "gelu", "swiglu"]
    activation_alpha: float
    activation_beta: float
    swiglu_fusion: Literal[0, 1]
    swiglu_limit: float
    swiglu_limit_after_activation: Literal[0]


def _activated(x: Tensor, mixture: Mixture) -> Tensor:
    if (kind := mixture.get("activation_type", "relu")) != "swiglu":
        return _PLAIN[kind](x)
    supported(mixture.get("swiglu_fusion") == 1, "swiglu whose gates are not interleaved")
    limit = mixture.get("swiglu_limit", math.inf)
    gate, gated = ct.minimum(x[..., ::2], limit), ct.clip(x[..., 1::2], -limit, limit)
    return gate * ct.sigmoid(mixture.get("activation_alpha", 1.0) * gate) * (gated + mixture.get("activation_beta", 0))


def _mixed(x: Tensor, scores: Tensor, up: Layer, down: Layer, mixture: Mixture) -> Tensor:
    best, ids = ct.top_k(scores.astype(ct.f32), mixture.get("k", 1))
    shares = (
        ct.softmax(best) if mixture.get("normalize_routing_weights") else ct.take_along_axis(ct.softmax(scores), ids)
    )
    hidden = _activated(up(x.reshape(len(scores), 1, x.shape[-1]), ids), mixture)
    return ct.sum(down(hidden, ids) * shares[..., None], 1).reshape(x.shape).astype(x.dtype)


def _biased(product: Tensor, bias: Tensor | None, ids: Tensor) -> Tensor:
    return product if bias is None else product + bias[ids]


@operator("MoE", domains=[MICROSOFT])
def experts(
    x: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    *third: Tensor | None,
    **mixture: Unpack[Mixture],
) -> Tensor:
    supported(all(each is None for each in third), "a third layer")

    def layer(weights: Tensor, bias: Tensor | None) -> Layer:
        return lambda rows, ids: _biased(ct.expert_linear(rows, weights, ids), bias, ids)

    return _mixed(x, scores, layer(up, up_bias), layer(down, down_bias), mixture)


def _quantised_layer(packed: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int) -> Layer:
    def decoded(which: Tensor | slice) -> Tensor:
        codes, factors = unpacked(packed[which], bits), scales[which]
        offsets = (
            ct.full((), 2 ** (bits - 1))
            if zeros is None
            else unpacked(zeros[which], bits)[..., : factors.shape[-1]].reshape(*codes.shape[:2], -1)
        )
        factors = factors.reshape(*codes.shape[:2], -1).astype(ct.f32)
        return dequantise(codes, factors, offsets, axis=-1, block_size=codes.shape[-1] // factors.shape[-1])

    def layer(rows: Tensor, ids: Tensor) -> Tensor:
        # A few tokens decode only the experts that they choose.
        if ids.size < len(packed):
            return _biased(
                ct.expert_linear(rows, decoded(ids.ravel()), ct.arange(ids.size).reshape(ids.shape)), bias, ids
            )
        return _biased(ct.expert_linear(rows, decoded(slice(None)), ids), bias, ids)

    return layer


@operator("QMoE", domains=[MICROSOFT])
def quantised_experts(
    x: Tensor,
    scores: Tensor,
    up: Tensor,
    up_scales: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor,
    down_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_scales: Tensor | None = None,
    third_bias: Tensor | None = None,
    up_zeros: Tensor | None = None,
    down_zeros: Tensor | None = None,
    *others: Tensor | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    **mixture: Unpack[Mixture],
) -> Tensor:
    """The shapes of the scales tell the size of a block."""
    supported(all(each is None for each in (third, *others)), "a third layer, or router weights")
    first = _quantised_layer(up, up_scales, up_zeros, up_bias, expert_weight_bits)
    second = _quantised_layer(down, down_scales, down_zeros, down_bias, expert_weight_bits)
    return _mixed(x, scores, first, second, mixture)

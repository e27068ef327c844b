"""gpt-oss: attention with sinks, a window in every other block, and experts with biases."""

from dataclasses import replace
from functools import partial

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.attention import head_size, read_attention, window_of
from crosstie.plugins.architectures.feed_forward import read_experts
from crosstie.plugins.architectures.model import Block, Model
from crosstie.plugins.architectures.rope import read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder
from crosstie.plugins.files import ModelFile

_STEEPNESS, _LIMIT = 1.702, 7.0


def _gating(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    gate = ct.minimum(gate, limit)
    return gate * ct.sigmoid(gate * _STEEPNESS) * (ct.clip(up, -limit, limit) + 1)


def build(file: ModelFile) -> Model:
    size = head_size(Weights(file))
    rope = read_rope(file, rotated_size(file, size, size))

    def block(w: Weights) -> Block:
        attention, experts = read_attention(w, size, rope, window=window_of(w, period=2)), read_experts(w)
        count, width, inner = experts.down.shape
        rows = {"gate": inner, "up": inner, "down": width}
        biases = [w.tensor(f"ffn_{name}_exps", count, each, suffix=".bias") for name, each in rows.items()]
        limit = file.metadata.numbers("swiglu_clamp_exp", (w.index or 0) + 1, _LIMIT)[-1]
        experts = replace(experts, gating=partial(_gating, limit=limit), biases=biases)
        attention = replace(attention, sinks=w.tensor("attn_sinks", attention.heads))
        return Block(w.norm("attn_norm"), attention, w.norm("post_attention_norm"), experts)

    return decoder(file, block)

"""Gemma 3: a norm after each step as well as before it, GELU gates, and full attention in every sixth block."""

import math
from dataclasses import dataclass, replace

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.attention import head_size, read_attention, window_of
from crosstie.plugins.architectures.feed_forward import read_dense
from crosstie.plugins.architectures.model import Block, Chain, Layer, Model
from crosstie.plugins.architectures.rope import read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder
from crosstie.plugins.files import ModelFile

FULL_EVERY = 6
_BLOCKS_OF_27B = 62


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return ct.gelu(gate, approximate="tanh") * up


@dataclass(frozen=True, eq=False)
class SoftCap:
    limit: float

    def __call__(self, x: Tensor) -> Tensor:
        return ct.tanh(x / self.limit) * self.limit


def read_gelu_dense(w: Weights) -> Layer:
    return replace(read_dense(w), gating=geglu)


def with_gemma_ends(file: ModelFile, model: Model) -> Model:
    """Embeddings are scaled up, and logits may be capped."""
    if model.heads:
        raise file.metadata.error("nextn_predict_layers", f"must be 0 in a {file.architecture} model")
    limit = file.metadata.number("final_logit_softcapping", 0.0)
    output = Chain([model.output, SoftCap(limit)]) if limit else model.output
    return replace(model, output=output, embedding_scale=math.sqrt(model.width))


def build(file: ModelFile) -> Model:
    size = head_size(Weights(file))
    rotated = rotated_size(file, size, size)
    full, sliding = read_rope(file, rotated), read_rope(file, rotated, base_key="rope.freq_base_swa", scaled=False)
    # The converter leaves out the scale of the scores, which differs only in the largest model.
    largest = file.metadata.integer("block_count") == _BLOCKS_OF_27B

    def block(w: Weights) -> Block:
        window = window_of(w, FULL_EVERY)
        scale = math.sqrt(w.count("attention.head_count") / w.width) if largest else None
        attention = read_attention(w, size, sliding if window else full, head_norms=True, window=window, scale=scale)
        return Block(
            w.norm("attn_norm"),
            replace(attention, output=Chain([attention.output, w.norm("post_attention_norm")])),
            w.norm("ffn_norm"),
            Chain([read_gelu_dense(w), w.norm("post_ffw_norm")]),
        )

    return with_gemma_ends(file, decoder(file, block))

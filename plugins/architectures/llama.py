"""Llama, and the Qwen and Phi models that differ from it in biases, head norms, experts, fused matrices or rope."""

from crosstie.plugins.architectures.attention import head_size, read_attention, window_of
from crosstie.plugins.architectures.feed_forward import read_feed_forward, read_fused
from crosstie.plugins.architectures.model import Block, Model
from crosstie.plugins.architectures.rope import read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder
from crosstie.plugins.files import ModelFile


def build(file: ModelFile) -> Model:
    size = head_size(Weights(file))
    rope = read_rope(file, rotated_size(file, size, size), interleaved=file.architecture == "llama")

    def block(w: Weights) -> Block:
        attention = read_attention(w, size, rope, head_norms=file.architecture.startswith("qwen3"), window=window_of(w))
        feed_forward = read_fused(w) if file.architecture == "phi3" else read_feed_forward(w)
        return Block(w.norm("attn_norm"), attention, w.norm("ffn_norm"), feed_forward)

    return decoder(file, block)

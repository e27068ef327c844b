"""Llama, and the Qwen models that differ from it only in biases, head norms, experts and the pairs that rotate."""

from crosstie.plugins.architectures.attention import head_size, read_attention
from crosstie.plugins.architectures.feed_forward import read_feed_forward
from crosstie.plugins.architectures.model import Block, Model
from crosstie.plugins.architectures.rope import read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder
from crosstie.plugins.files import ModelFile


def build(file: ModelFile) -> Model:
    size = head_size(Weights(file))
    rope = read_rope(file, rotated_size(file, size, size), interleaved=file.architecture == "llama")

    def block(w: Weights) -> Block:
        attention = read_attention(w, size, rope, head_norms=file.architecture.startswith("qwen3"))
        return Block(w.norm("attn_norm"), attention, w.norm("ffn_norm"), read_feed_forward(w))

    return decoder(file, block)

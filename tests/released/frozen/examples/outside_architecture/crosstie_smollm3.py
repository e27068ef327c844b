"""SmolLM3: a Llama in which every fourth layer does not rotate its queries and keys.

After `pip install ./examples/outside_architecture`, every command runs GGUF files of this architecture.
"""

from dataclasses import replace

import crosstie as ct
from crosstie.plugins.architectures import Architecture


def build(file):
    # Every plugin is imported on every run, so the heavier imports wait until they are needed.
    from crosstie.plugins.architectures.attention import head_size, read_attention
    from crosstie.plugins.architectures.feed_forward import read_dense
    from crosstie.plugins.architectures.model import Block
    from crosstie.plugins.architectures.rope import read_rope
    from crosstie.plugins.architectures.weights import Weights, decoder

    size = head_size(Weights(file))
    rope = read_rope(file, size, interleaved=True)

    def block(w):
        attention = read_attention(w, size, rope)
        if w.index % 4 == 3:
            attention = replace(attention, rope=lambda x, batch: x)
        return Block(w.norm("attn_norm"), attention, w.norm("ffn_norm"), read_dense(w))

    return decoder(file, block)


@ct.hookimpl
def crosstie_architectures():
    return [Architecture("smollm3", build)]

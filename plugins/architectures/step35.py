"""Step 3.5: sliding and full attention with a gate for each head, experts, and chained prediction heads."""

from crosstie.plugins.architectures.attention import head_size, read_attention
from crosstie.plugins.architectures.feed_forward import read_feed_forward
from crosstie.plugins.architectures.model import Block, Model
from crosstie.plugins.architectures.rope import read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder
from crosstie.plugins.files import ModelFile


def build(file: ModelFile) -> Model:
    settings, size = file.metadata, head_size(Weights(file))
    rotated, window = rotated_size(file, size, size), settings.integer("attention.sliding_window", minimum=1)
    full = read_rope(file, rotated // 2)
    sliding = read_rope(file, rotated, base_key="rope.freq_base_swa", scaled=False)

    def block(w: Weights) -> Block:
        reach = (w.index or 0) + 1
        slides = settings.flags("attention.sliding_window_pattern", reach)[-1]
        limit, dense_limit = (settings.numbers(f"swiglu_clamp_{kind}", reach, 0.0)[-1] for kind in ("exp", "shexp"))
        attention = read_attention(w, size, sliding if slides else full, head_norms=True, window=window * slides)
        feed_forward = read_feed_forward(w, sigmoid=True, normalised=False, limit=limit, dense_limit=dense_limit)
        return Block(w.norm("attn_norm"), attention, w.norm("ffn_norm"), feed_forward)

    return decoder(file, block, heads_read_normed=False)

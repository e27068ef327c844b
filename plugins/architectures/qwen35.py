"""Qwen3.5 and Qwen3-Next: gated delta-net layers, with gated attention in every few."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.attention import head_size, read_attention
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.feed_forward import read_feed_forward
from crosstie.plugins.architectures.model import Block, Layer, Model, Norm
from crosstie.plugins.architectures.packed import Packed, for_each
from crosstie.plugins.architectures.rope import read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder, trunk_length
from crosstie.plugins.files import ModelFile


@dataclass(frozen=True, eq=False)
class DeltaNet:
    inputs: Sequence[Layer]
    """The projections of qkv and of the output gate, or one that gives both for each key head in turn."""
    rates: Sequence[Layer]
    """The projections of beta and alpha, or one that gives both for each key head in turn."""
    taps: Tensor
    decay: Tensor
    step_bias: Tensor
    norm: Norm
    output: Layer
    key_heads: int
    key_size: int
    heads: int
    size: int
    grouped: bool
    takes_packed = True

    @property
    def memory(self) -> Sequence[Memory]:
        channels, width = self.taps.shape
        return Memory((width - 1, channels), True), Memory((self.heads, self.size, self.key_size), True)

    def __call__(self, h: Tensor, batch: Batch | Packed, state: State) -> Tensor:
        mixed, z = self._inputs(h)
        z = ct.silu(z)
        beta, alpha = self._rates(h)
        beta, gate = ct.sigmoid(beta), self.decay * ct.softplus(alpha + self.step_bias)
        y = for_each(batch, partial(self._recur, state), mixed, gate, beta)
        return self.output(self.norm(y).reshape(z.shape) * z)

    def _recur(self, state: State, batch: Batch, mixed: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
        rows, (windows, matrices), both = mixed.shape[:2], state, 2 * self.key_heads * self.key_size
        mixed = ct.silu(batch.convolve(mixed, self.taps, windows))
        qk = ct.l2_norm(mixed[..., :both].reshape(*rows, -1, self.key_size), eps=self.norm.eps)
        q, k = qk[:, :, : self.key_heads], qk[:, :, self.key_heads :]
        v = mixed[..., both:].reshape(*rows, -1, self.size)
        return batch.delta(q, k, v, gate[..., None], beta, matrices, self.grouped)

    def _inputs(self, h: Tensor) -> list[Tensor]:
        if len(self.inputs) == 2:
            return [projection(h) for projection in self.inputs]
        by_head = self.inputs[0](h).reshape(*h.shape[:2], self.key_heads, -1)
        values = self.heads // self.key_heads * self.size
        edges = itertools.accumulate([0, self.key_size, self.key_size, values, values])
        *qkv, z = (by_head[..., start:end].reshape(*h.shape[:2], -1) for start, end in itertools.pairwise(edges))
        return [ct.concat(qkv, axis=-1), z]

    def _rates(self, h: Tensor) -> list[Tensor]:
        if len(self.rates) == 2:
            return [projection(h) for projection in self.rates]
        both = self.rates[0](h).reshape(*h.shape[:2], self.key_heads, 2, -1)
        return [both[:, :, :, which].reshape(*h.shape[:2], self.heads) for which in range(2)]


def read_delta_net(w: Weights) -> DeltaNet:
    key_heads, key_size, heads = w.count("ssm.group_count"), w.count("ssm.state_size"), w.count("ssm.time_step_rank")
    inner, width = w.count("ssm.inner_size"), w.file.metadata.integer("ssm.conv_kernel", minimum=2)
    if heads % key_heads or inner % heads:
        raise w.file.metadata.error("ssm.time_step_rank", f"must be a multiple of {key_heads} that divides {inner}")
    channels = 2 * key_heads * key_size + inner
    rates = {"ssm_ba": 2 * heads} if w.has("ssm_ba") else {"ssm_beta": heads, "ssm_alpha": heads}
    inputs = {"ssm_in": channels + inner} if w.has("ssm_in") else {"attn_qkv": channels, "attn_gate": inner}
    return DeltaNet(
        [w.linear(name, rows) for name, rows in inputs.items()],
        [w.linear(name, rows) for name, rows in rates.items()],
        w.tensor("ssm_conv1d", channels, width),
        w.tensor("ssm_a", heads, suffix=""),
        w.tensor("ssm_dt", heads, suffix=".bias"),
        w.norm("ssm_norm", inner // heads),
        w.linear("ssm_out", w.width, inner),
        key_heads,
        key_size,
        heads,
        inner // heads,
        # The converter reorders the value heads of the other two, so that key heads repeat in turn.
        grouped=w.file.architecture == "qwen3next",
    )


def build(file: ModelFile) -> Model:
    settings, size, trunk = file.metadata, head_size(Weights(file)), trunk_length(file)
    # Text has the same position in all of Qwen3.5's rope sections, so they make no difference.
    rope = read_rope(file, rotated_size(file, size, size // 4))
    if "attention.recurrent_layers" in settings:
        flags = settings.flags("attention.recurrent_layers", trunk)
    else:
        interval = settings.integer("full_attention_interval", 4, minimum=1)
        flags = tuple((index + 1) % interval > 0 for index in range(trunk))
    recurrent = {index for index, flag in enumerate(flags) if flag}

    def block(w: Weights) -> Block:
        mixer = (
            read_delta_net(w)
            if w.index in recurrent
            else read_attention(w, size, rope, head_norms=True, gate_in_query=True)
        )
        return Block(w.norm("attn_norm"), mixer, w.norm("post_attention_norm"), read_feed_forward(w))

    return decoder(file, block)

"""Gemma 4: Gemma 3 with wider heads in full blocks, and any of shared caches, embeddings for each block and experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.attention import head_counts, head_size, window_of
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.feed_forward import Experts, read_experts
from crosstie.plugins.architectures.gemma3 import FULL_EVERY, geglu, read_gelu_dense, with_gemma_ends
from crosstie.plugins.architectures.model import Block, Chain, Layer, Model, Norm
from crosstie.plugins.architectures.packed import Packed, for_each
from crosstie.plugins.architectures.rope import Rope, read_rope, rotated_size
from crosstie.plugins.architectures.weights import Weights, decoder, trunk_length
from crosstie.plugins.files import ModelFile


@dataclass(frozen=True, eq=False)
class KeysAndValues:
    keys: Layer
    values: Layer | None
    """Without it, the values come from the projection of the keys."""
    key_norm: Norm
    heads: int


@dataclass(frozen=True, eq=False)
class UnscaledAttention:
    queries: Layer
    query_norm: Layer
    own: KeysAndValues | None
    """Without them, it reads the cache of an earlier block."""
    output: Layer
    size: int
    rope: Rope
    window: int
    takes_packed = True

    @property
    def memory(self) -> Sequence[Memory]:
        return Memory.for_attention(self.own.heads, self.size, self.window) if self.own else []

    def __call__(self, h: Tensor, batch: Batch | Packed, state: State) -> Tensor:
        by_head, own = (*h.shape[:2], -1, self.size), self.own
        heads = [self.queries(h).reshape(by_head)]
        if own:
            k = own.keys(h).reshape(by_head)
            heads += k, ct.rms_norm(own.values(h).reshape(by_head) if own.values else k, eps=own.key_norm.eps)
        y = for_each(batch, partial(self._attend, state), *heads)
        return self.output(y.reshape(*h.shape[:2], -1))

    def _attend(self, state: State, batch: Batch, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        q = self.rope(self.query_norm(q), batch)
        if not self.own:
            return batch.recall(q, state, self.window, scale=1.0)
        k, v = keys_and_values
        return batch.attend(q, self.rope(self.own.key_norm(k), batch), v, state, self.window, scale=1.0)


@dataclass(frozen=True, eq=False)
class DenseAndExperts:
    """Each of the two, and the router, has its own norm of the input."""

    dense: Layer
    router_norm: Layer
    norm_before: Layer
    experts: Experts
    norm_after: Layer

    def __call__(self, x: Tensor) -> Tensor:
        routed_by = self.router_norm(x) / math.sqrt(x.shape[-1])
        return self.dense(x) + self.norm_after(self.experts(self.norm_before(x), routed_by))


@dataclass(frozen=True, eq=False)
class LayerInputs:
    table: Tensor
    projection: Layer
    norm: Layer
    size: int

    def __call__(self, tokens: Tensor, x: Tensor) -> Tensor:
        by_block = (*tokens.shape, -1, self.size)
        projected = self.norm((self.projection(x) / math.sqrt(x.shape[-1])).reshape(by_block))
        return (projected + ct.embed(self.table, tokens).reshape(by_block) * math.sqrt(self.size)) / math.sqrt(2)


@dataclass(frozen=True, eq=False)
class Gemma4Block(Block):
    """Its last step needs the batch, so `mix` does them all."""

    index: int
    input_gate_and_projection: tuple[Layer, Layer] | None
    scale: Tensor | None
    takes_packed = True

    def mix(self, x: Tensor, batch: Batch | Packed, state: State) -> Tensor:
        x = super().feed(super().mix(x, batch, state))
        if self.input_gate_and_projection:
            gate, projection = self.input_gate_and_projection
            x = x + projection(geglu(gate(x), for_each(batch, self._own_inputs)))
        return x if self.scale is None else x * self.scale

    def _own_inputs(self, batch: Batch) -> Tensor:
        assert batch.layer_inputs is not None
        return batch.layer_inputs[:, :, self.index]

    def feed(self, x: Tensor) -> Tensor:
        return x


def _read_attention(w: Weights, size: int, rope: Rope, shares: bool) -> UnscaledAttention:
    (heads, key_heads), own = head_counts(w), None
    # A block that shares a cache may still carry these weights, which the model was trained without.
    if not shares or w.has("attn_k"):
        values = w.linear("attn_v", key_heads * size) if w.has("attn_v") else None
        own = KeysAndValues(w.linear("attn_k", key_heads * size), values, w.norm("attn_k_norm", size), key_heads)
    return UnscaledAttention(
        w.linear("attn_q", heads * size),
        w.norm("attn_q_norm", size),
        None if shares else own,
        Chain([w.linear("attn_output", w.width, heads * size), w.norm("post_attention_norm")]),
        size,
        rope,
        window_of(w, FULL_EVERY),
    )


def _read_feed_forward(w: Weights) -> Layer:
    norm, dense = w.norm("ffn_norm"), read_gelu_dense(w)
    if not w.has("ffn_gate_inp"):
        return Chain([norm, dense])
    experts = read_experts(w)
    return DenseAndExperts(
        Chain([norm, dense, w.norm("post_ffw_norm_1")]),
        Norm(w.tensor("ffn_gate_inp", w.width, suffix=".scale"), norm.eps),
        w.norm("pre_ffw_norm_2"),
        replace(experts, gating=geglu, scales=w.tensor("ffn_down_exps", experts.down.shape[0], suffix=".scale")),
        w.norm("post_ffw_norm_2"),
    )


def _state_owners(file: ModelFile, slides: Sequence[bool]) -> dict[int, int]:
    """The last few blocks read the cache of the last block of their kind that has one."""
    first = len(slides) - file.metadata.integer("attention.shared_kv_layers", 0, maximum=len(slides) - 1)
    last_of_kind = {kind: index for index, kind in enumerate(slides[:first])}
    if last_of_kind.keys() != set(slides):
        raise file.metadata.error("attention.shared_kv_layers", "must leave a sliding and a full block to share with")
    return {index: last_of_kind[slides[index]] for index in range(first, len(slides))}


def build(file: ModelFile) -> Model:
    outer, blocks = Weights(file), trunk_length(file)
    full_size, sliding_size = head_size(outer), head_size(outer, "_swa")
    full = read_rope(file, rotated_size(file, full_size, full_size))
    rotated = rotated_size(file, sliding_size, sliding_size, "rope.dimension_count_swa")
    sliding = read_rope(file, rotated, base_key="rope.freq_base_swa", scaled=False)
    owners = _state_owners(file, [window_of(Weights(file, index), FULL_EVERY) > 0 for index in range(blocks)])
    extra = file.metadata.integer("embedding_length_per_layer_input", 0)

    def block(w: Weights) -> Block:
        size, rope = (sliding_size, sliding) if window_of(w, FULL_EVERY) else (full_size, full)
        gate_and_projection = None
        if extra:
            projection = Chain([w.linear("proj", w.width, extra), w.norm("post_norm")])
            gate_and_projection = w.linear("inp_gate", extra), projection
        return Gemma4Block(
            w.norm("attn_norm"),
            _read_attention(w, size, rope, w.index in owners),
            Chain([]),
            Chain([_read_feed_forward(w), w.norm("post_ffw_norm")]),
            w.index or 0,
            gate_and_projection,
            w.tensor("layer_output_scale", 1) if w.has("layer_output_scale") else None,
        )

    model = replace(with_gemma_ends(file, decoder(file, block)), state_owners=owners)
    if not extra:
        return model
    table = outer.tensor("per_layer_token_embd", model.vocabulary, blocks * extra)
    projection, norm = outer.linear("per_layer_model_proj", blocks * extra), outer.norm("per_layer_proj_norm", extra)
    return replace(model, layer_inputs=LayerInputs(table, projection, norm, extra))

"""What an architecture builds: a decoder, and the heads that predict further tokens."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.packed import Packed, for_each, takes_packed

Layer = Callable[[Tensor], Tensor]
"""Works on each row of [sequences, tokens, width] alone."""


class Mixer(Protocol):
    """Carries information from token to token. If its class sets `takes_packed`, its batch may be a `Packed`."""

    @property
    def memory(self) -> Sequence[Memory]: ...

    def __call__(self, h: Tensor, batch: Batch, state: State) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return ct.rms_norm(x, self.weight, eps=self.eps)


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return ct.linear(x, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Chain:
    layers: Sequence[Layer]

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def mixed(owner: object, mix: Callable[..., Tensor], x: Tensor, batch: Batch | Packed, state: State) -> Tensor:
    """`mix(x, batch, state)`. Unless its owner takes a `Packed`, it runs for each batch in turn."""
    if takes_packed(owner):
        return mix(x, batch, state)
    return for_each(batch, lambda part, rows: mix(rows, part, state), x)


@dataclass(frozen=True, eq=False)
class Block:
    """Two residual steps. They are apart so that rows which nobody reads can be dropped between them."""

    mixer_norm: Layer
    mixer: Mixer
    feed_norm: Layer
    feed_forward: Layer
    takes_packed = True

    def mix(self, x: Tensor, batch: Batch | Packed, state: State) -> Tensor:
        return x + mixed(self.mixer, self.mixer, self.mixer_norm(x), batch, state)

    def feed(self, x: Tensor) -> Tensor:
        return x + self.feed_forward(self.feed_norm(x))


@dataclass(frozen=True, eq=False)
class Head:
    """Multi-token prediction: from a token and the hidden state before it, the logits of the next token."""

    embedding: Tensor
    token_norm: Layer
    hidden_norm: Layer
    projection: Layer
    block: Block
    norm: Layer
    output: Layer

    def mix(self, hidden: Tensor, batch: Batch, state: State) -> Tensor:
        both = [self.token_norm(ct.embed(self.embedding, batch.tokens)), self.hidden_norm(hidden)]
        return self.block.mix(self.projection(ct.concat(both, axis=-1)), batch, state)


@dataclass(frozen=True, eq=False)
class Model:
    """Its parts are dataclasses, so that their weights can be found and counted."""

    embedding: Tensor
    blocks: Sequence[Block]
    norm: Layer
    output: Layer
    context: int
    """The length that it was trained for."""
    heads: Sequence[Head] = ()
    heads_read_normed: bool = True
    """Whether a head is given the hidden state after the final norm, or before it."""
    embedding_scale: float = 1.0
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None
    """From tokens and their embeddings, the `layer_inputs` of a batch."""
    state_owners: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """For a block that keeps no state, the earlier block whose state it reads."""

    def embed(self, batch: Batch) -> tuple[Tensor, Batch]:
        """What the first block is given."""
        x = ct.embed(self.embedding, batch.tokens)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        return x, batch._replace(layer_inputs=self.layer_inputs(batch.tokens, x)) if self.layer_inputs else batch

    def shared(self, states: Sequence[State]) -> list[State]:
        """The state to give each block, from what each asked for."""
        return [states[self.state_owners.get(index, index)] for index in range(len(states))]

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]


def weight_bytes(*parts: object) -> int:
    """The size of the tensors in these parts of a model. One that they share counts once."""
    return sum({id(tensor): tensor.nbytes for tensor in _tensors(parts)}.values())


def _tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple | list):
        for each in part:
            yield from _tensors(each)
    elif dataclasses.is_dataclass(part):
        yield from _tensors([getattr(part, field.name) for field in dataclasses.fields(part)])

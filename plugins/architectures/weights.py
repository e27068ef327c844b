"""Finds a model's weights by GGUF's names, and puts a decoder together from its blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from crosstie import Tensor
from crosstie.plugins.architectures.model import Block, Head, Linear, Model, Norm
from crosstie.plugins.files import ModelFile

MAX_BLOCKS = 4096


@dataclass(frozen=True)
class Weights:
    """The tensors of one block, or, with no `index`, those outside the blocks. Each is checked against its shape."""

    file: ModelFile
    index: int | None = None

    @property
    def width(self) -> int:
        return self.file.metadata.integer("embedding_length", minimum=1)

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return self._name(name, suffix) in self.file.tensors

    def tensor(self, name: str, *shape: int, suffix: str = ".weight") -> Tensor:
        return self.file.tensor(self._name(name, suffix), shape)

    def rows(self, name: str, axis: int = 0) -> int:
        """The length of an axis that the file's settings need not state."""
        shape = self.file.tensor(self._name(name, ".weight")).shape
        return shape[min(axis, len(shape) - 1)]

    def bias(self, name: str, size: int) -> Tensor | None:
        return self.tensor(name, size, suffix=".bias") if self.has(name, ".bias") else None

    def linear(self, name: str, outputs: int, inputs: int | None = None) -> Linear:
        return Linear(self.tensor(name, outputs, inputs or self.width), self.bias(name, outputs))

    def norm(self, name: str, size: int | None = None) -> Norm:
        eps = self.file.metadata.number("attention.layer_norm_rms_epsilon")
        if eps < 0:
            raise self.file.metadata.error("attention.layer_norm_rms_epsilon", f"cannot be {eps}")
        return Norm(self.tensor(name, size or self.width), eps)

    def count(self, key: str, default: int | None = None) -> int:
        """A positive setting that a file may give once, or for each block."""
        value = self.file.metadata.integers(key, (self.index or 0) + 1, default)[-1]
        if value < 1:
            raise self.file.metadata.error(key, f"must be positive, not {value}")
        return value

    def _name(self, name: str, suffix: str) -> str:
        return f"{name}{suffix}" if self.index is None else f"blk.{self.index}.{name}{suffix}"


def trunk_length(file: ModelFile) -> int:
    """The number of blocks before those that predict further tokens."""
    blocks = file.metadata.integer("block_count", minimum=1, maximum=MAX_BLOCKS)
    return blocks - file.metadata.integer("nextn_predict_layers", 0, maximum=blocks - 1)


def decoder(file: ModelFile, block: Callable[[Weights], Block], *, heads_read_normed: bool = True) -> Model:
    w, trunk = Weights(file), trunk_length(file)
    vocabulary = w.rows("token_embd")
    embedding, norm = w.tensor("token_embd", vocabulary, w.width), w.norm("output_norm")
    output = w.linear("output", vocabulary) if w.has("output") else Linear(embedding)

    def head(w: Weights) -> Head:
        return Head(
            w.tensor("nextn.embed_tokens", *embedding.shape) if w.has("nextn.embed_tokens") else embedding,
            w.norm("nextn.enorm"),
            w.norm("nextn.hnorm"),
            w.linear("nextn.eh_proj", w.width, 2 * w.width),
            block(w),
            w.norm("nextn.shared_head_norm") if w.has("nextn.shared_head_norm") else norm,
            w.linear("nextn.shared_head_head", vocabulary) if w.has("nextn.shared_head_head") else output,
        )

    layers = [Weights(file, index) for index in range(file.metadata.integer("block_count"))]
    blocks = [block(each) for each in layers[:trunk]]
    # A file may count heads in its settings and leave their tensors out.
    heads = [head(each) for each in layers[trunk:] if each.has("nextn.eh_proj")]
    context = file.metadata.integer("context_length", minimum=1)
    return Model(embedding, blocks, norm, output, context, heads, heads_read_normed)

"""A model's files, seen in GGUF's conventions whatever their format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import crosstie as ct
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.metadata import Metadata

if TYPE_CHECKING:
    from crosstie.plugins.files.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class ModelFile:
    """Tensors have GGUF's names and numpy's axis order, and are read only when a device prepares them."""

    source: str
    metadata: Metadata = field(repr=False)
    tensors: Mapping[str, ct.Tensor] = field(repr=False)
    load_tokenizer: Callable[[], Tokenizer | None] = field(default=lambda: None, repr=False)
    _taken: set[str] = field(default_factory=set, init=False, repr=False)

    @property
    def architecture(self) -> str:
        return self.metadata.text("general.architecture")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Built on first use. None when the files hold none."""
        return self.load_tokenizer()

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> ct.Tensor:
        """A tensor that must be there, and must have `shape` if that is given."""
        if name not in self.tensors:
            raise ModelFileError(f"{self.source} lacks the tensor {name}, which a {self.architecture} model needs")
        found = self.tensors[name]
        self._taken.add(name)
        if shape is not None and found.shape != tuple(shape):
            raise ModelFileError(
                f"{self.source}: tensor {name} has the shape {list(found.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        return found

    def untaken(self) -> list[str]:
        """The names that `tensor` has not been asked for."""
        return [name for name in self.tensors if name not in self._taken]

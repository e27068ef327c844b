"""Rotary positions, with the ways that files stretch them."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.files import ModelFile, ModelFileError

_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32.0, 1.0


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float64]
    interleaved: bool = False
    magnitude: float = 1.0
    _tables: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return ct.rope(x, self._table(batch.context), batch.positions, interleaved=self.interleaved)

    def _table(self, context: int) -> Tensor:
        frequencies, magnitude = self.frequencies, self.magnitude

        def load() -> NDArray[np.float32]:
            angles = np.outer(np.arange(context), frequencies)
            return np.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=-1) * magnitude, np.float32)

        if context not in self._tables:
            self._tables[context] = ct.lazy_constant(load, (context, len(frequencies), 2), ct.f32, "rope_table")
        return self._tables[context]


def rotated_size(file: ModelFile, head_size: int, default: int) -> int:
    size = file.metadata.integer("rope.dimension_count", default, minimum=2, maximum=head_size)
    if size % 2 or not size:
        raise file.metadata.error("rope.dimension_count", f"must be even, not {size}")
    return size


def read_rope(
    file: ModelFile, size: int, *, interleaved: bool = False, base_key: str = "rope.freq_base", scaled: bool = True
) -> Rope:
    """The rotation of the first `size` elements of a head."""
    settings, pairs = file.metadata, size // 2
    base = settings.number(base_key, 10_000.0)
    if base <= 1:
        raise settings.error(base_key, f"must be above 1, not {base}")
    frequencies = base ** (-np.arange(pairs) / pairs)
    if not scaled:
        return Rope(frequencies, interleaved)
    if "rope_freqs.weight" in file.tensors:
        # Llama 3's scaling, which the converter stores as a divisor for each frequency.
        length = max(file.tensor("rope_freqs.weight").size, pairs)
        divisors = np.asarray(file.tensor("rope_freqs.weight", (length,)))[:pairs]
        if not (divisors > 0).all():
            raise ModelFileError(f"{file.source}: tensor rope_freqs.weight must hold positive numbers")
        frequencies = frequencies / divisors
    kind, factor = settings.text("rope.scaling.type", "linear"), settings.number("rope.scaling.factor", 1.0) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise settings.error("rope.scaling.type", f"must be none, linear or yarn, not {kind!r}")
    if factor < 0:
        raise settings.error("rope.scaling.factor", f"cannot be {factor}")
    if kind != "yarn":
        return Rope(frequencies / (factor if kind == "linear" else 1.0), interleaved)
    trained = settings.integer("rope.scaling.original_context_length", settings.integer("context_length"), minimum=1)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times)) / math.log(base)

    first = max(math.floor(pair_that_turns(_YARN_FAST_TURNS)), 0)
    last = min(math.ceil(pair_that_turns(_YARN_SLOW_TURNS)), size - 1)
    stretched = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
    magnitude = (1 + 0.1 * math.log(max(factor, 1.0))) * settings.number("rope.scaling.attn_factor", 1.0)
    return Rope(frequencies * (1 - stretched + stretched / factor), interleaved, magnitude)

"""Rotary positions, with the ways that files stretch them."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.files import Metadata, ModelFile, ModelFileError

_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32.0, 1.0


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float64]
    interleaved: bool = False
    magnitude: float = 1.0
    stretched: tuple[int, NDArray[np.float64]] | None = None
    """A context, and the frequencies for any that is longer."""
    _tables: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return ct.rope(x, self._table(batch.context), batch.positions, interleaved=self.interleaved)

    def _table(self, context: int) -> Tensor:
        frequencies, magnitude = self.frequencies, self.magnitude
        if self.stretched and context > self.stretched[0]:
            frequencies = self.stretched[1]

        def load() -> NDArray[np.float32]:
            angles = np.outer(np.arange(context), frequencies)
            return np.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=-1) * magnitude, np.float32)

        if context not in self._tables:
            self._tables[context] = ct.lazy_constant(load, (context, len(frequencies), 2), ct.f32, "rope_table")
        return self._tables[context]


def rotated_size(file: ModelFile, head_size: int, default: int, key: str = "rope.dimension_count") -> int:
    size = file.metadata.integer(key, default, minimum=2, maximum=head_size)
    if size % 2 or not size:
        raise file.metadata.error(key, f"must be even, not {size}")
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
        frequencies = frequencies / _divisors(file, "rope_freqs.weight", pairs)
    long_rope = "rope_factors_long.weight" in file.tensors
    kind = settings.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and long_rope):
        raise settings.error("rope.scaling.type", f"must be none, linear or yarn, not {kind!r}")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0)) or 1.0
    if factor < 0:
        raise settings.error("rope.scaling.factor", f"cannot be {factor}")
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        slowed = _yarn_ramp(file, pairs, base)
        frequencies = frequencies * (1 - slowed + slowed / factor)
        magnitude *= _yarn_magnitude(settings, factor)
    elif kind == "linear":
        frequencies = frequencies / factor
    if not long_rope:
        return Rope(frequencies, interleaved, magnitude)
    short, long = (frequencies / _divisors(file, f"rope_factors_{each}.weight", pairs) for each in ("short", "long"))
    return Rope(short, interleaved, magnitude, (_original_context(settings), long))


def _divisors(file: ModelFile, name: str, pairs: int) -> NDArray[np.float64]:
    """One for each frequency. The converter stores Llama 3's, Phi's and Gemma 4's scaling in this way."""
    divisors = np.asarray(file.tensor(name, (max(file.tensor(name).size, pairs),)))[:pairs]
    if not (divisors > 0).all():
        raise ModelFileError(f"{file.source}: tensor {name} must hold positive numbers")
    return divisors.astype(np.float64)


def _original_context(settings: Metadata) -> int:
    return settings.integer("rope.scaling.original_context_length", settings.integer("context_length"), minimum=1)


def _yarn_ramp(file: ModelFile, pairs: int, base: float) -> NDArray[np.float64]:
    """From 0, for a pair that keeps its frequency, to 1, for one that is slowed in full."""
    settings = file.metadata

    def pair_that_turns(key: str, default: float) -> float:
        if (times := settings.number(key, default)) <= 0:
            raise settings.error(key, f"must be above 0, not {times}")
        return pairs * math.log(_original_context(settings) / (2 * math.pi * times)) / math.log(base)

    first = pair_that_turns("rope.scaling.yarn_beta_fast", _YARN_FAST_TURNS)
    last = pair_that_turns("rope.scaling.yarn_beta_slow", _YARN_SLOW_TURNS)
    # Only a folder has this key. gpt-oss was trained without the rounding.
    if settings.flag("rope.scaling.yarn_truncate", file.architecture != "gpt-oss"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(settings: Metadata, factor: float) -> float:
    usual = 1 + 0.1 * math.log(max(factor, 1.0))
    given = settings.number("rope.scaling.yarn_attn_factor", usual)
    # The converter also puts a config's `attn_factor` here, a multiplier that files use to cancel the usual value.
    return 1.0 if math.isclose(given * usual, 1, rel_tol=1e-5) else given

"""The shapes in which steps run. Each is compiled apart, so there are few, and a step is padded to the next."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.core.counts import power_of_two
from crosstie.plugins.architectures.batch import Memory
from crosstie.plugins.architectures.model import Model
from crosstie.plugins.generation.executables import Executables
from crosstie.plugins.generation.limits import Limits

# A processor pays for a padded row as for a real one, so it gets more widths.
PROCESSOR_WIDTHS = (4, 8, 16, 24, 32, 48, 64, 96)
ACCELERATOR_WIDTHS = (16,)
SHORTEST_SPAN = 256
_PACKED_WIDTHS = 4
"""A packed step's rows are a multiple of this share of a chunk, which products are fastest with."""
_CHUNK_PER_LANE = 8
"""Lanes up to this share of a chunk cost little, so there are no packed steps for fewer."""


class Shapes:
    def __init__(self, model: Model, placement: Sequence[ct.Device], limits: Limits, executables: Executables) -> None:
        self._model, self._placement, self._limits, self._executables = model, placement, limits, executables
        self._padding_is_dear = any(device.synchronous and not device.compiles_graphs for device in placement)

    def lanes(self, sequences: int) -> int:
        """Those of a decode step."""
        return min(power_of_two(sequences), self._limits.slots)

    def chunk_width(self, count: int) -> int:
        """The rows that `count` tokens of a prompt run as."""
        widths = PROCESSOR_WIDTHS if self._padding_is_dear else ACCELERATOR_WIDTHS
        return min(next((width for width in widths if width >= count), power_of_two(count)), self._limits.chunk)

    def of_chunk(self, start: int, end: int) -> tuple[int, int]:
        """All that tells apart the programs that read a prompt."""
        return self.chunk_width(end - start), self.span(end)

    def packed_lanes(self, sequences: int) -> int:
        return self.lanes(max(sequences, self._limits.chunk // _CHUNK_PER_LANE))

    def packed_widths(self, lanes: int) -> range:
        """The rows that a chunk may have in a step with so many lanes, from the fewest."""
        grain = max(self._limits.chunk // _PACKED_WIDTHS, 1)
        return range(grain - lanes % grain, self._limits.chunk + 1, grain)

    def packed_width(self, lanes: int, unread: int) -> int:
        widths = self.packed_widths(lanes)
        return next((width for width in widths if width >= unread), widths[-1])

    def span(self, length: int) -> int:
        """The part of the cache to show to attention. A device that pays for all that it is shown gets buckets."""
        context = self._limits.context
        return context if self._whole_cache else min(max(power_of_two(length), SHORTEST_SPAN), context)

    @cached_property
    def _whole_cache(self) -> bool:
        """Whether attention costs only what the positions ask for. Without a kernel for pages, all are copied."""
        blocks = zip(self._model.blocks, self._placement, strict=True)
        paged = {(device, memory.shape) for block, device in blocks for memory in block.mixer.memory if memory.paged}
        live = all(self._executables.capabilities(device).live_context for device in set(self._placement))
        return live and all(self._attends_to_pages(device, shape) for device, shape in paged)

    def _attends_to_pages(self, device: ct.Device, heads: tuple[int, ...]) -> bool:
        def attend(q: Tensor, indices: Tensor, cells: Tensor, scales: Tensor | None = None) -> Tensor:
            cache = ct.astype(cells, ct.f16 if scales is None else ct.i8)
            return ct.paged_attention(q, cache, cache, indices[:, :2], indices, key_scales=scales, value_scales=scales)

        arrays = self._limits._replace(pool=1).arrays(Memory(heads, paged=True))
        floats = [np.zeros(shape, np.float16) for shape, _ in arrays]
        arguments = np.zeros((1, 32, *heads), np.float32), np.zeros((1, 32), np.int32), *floats
        return self._executables.has_kernel(device, "paged_attention", attend, *arguments)

"""Places a model's layers on devices, and sizes the pool from the memory that is left."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import crosstie as ct
from crosstie.plugins.architectures.model import Model, weight_bytes
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.limits import Limits

SPARE_CONTEXTS = 3
"""The most that the pool has for keeping prefixes, beyond a context for each slot."""
_SHARE_OF_FREE = 4
"""Those take at most one part in this many of the memory that is left."""
_LARGEST_ARRAY = 2**31 - 1

Placement = tuple[ct.Device, ...]


@dataclass(frozen=True)
class Fitting:
    model: Model
    drafter: Drafter | None
    devices: Sequence[ct.Device]
    split: Sequence[float] | None
    budgets: Mapping[ct.Device, int] | None

    def fit(self, limits: Limits) -> tuple[Limits, Placement]:
        """Limits whose pool is 0 get one. `ct.OutOfMemory` is raised if not even one context fits."""
        if limits.pool:
            return limits, self._place(limits)
        whole = limits.pages_for(limits.context) * limits.page
        full = limits._replace(pool=limits.slots * whole)
        placement = self._try(full)
        if placement is None:
            pools = range(whole, full.pool, limits.page)
            fitting = bisect.bisect(pools, False, key=lambda pool: self._try(limits._replace(pool=pool)) is None)
            smaller = limits._replace(pool=pools[fitting - 1] if fitting else whole)
            return smaller, self._place(smaller)
        for spare in range(SPARE_CONTEXTS * whole, 0, -whole):
            larger = limits._replace(pool=full.pool + spare)
            with_margin = limits._replace(pool=full.pool + _SHARE_OF_FREE * spare)
            if self._allocates(larger) and self._try(with_margin) == placement:
                return larger, placement
        return full, placement

    def _allocates(self, limits: Limits) -> bool:
        largest = min(device.capabilities.max_allocation or _LARGEST_ARRAY for device in self.devices)
        shapes = [limits.layout(memory) for block in self.model.blocks for memory in block.mixer.memory]
        return all(math.prod(shape) * ct.f16.itemsize <= min(largest, _LARGEST_ARRAY) for shape in shapes)

    def _try(self, limits: Limits) -> Placement | None:
        try:
            return self._place(limits)
        except ct.OutOfMemory:
            return None

    def _place(self, limits: Limits) -> Placement:
        return ct.share_layers(self._layer_sizes(limits), self.devices, self.split, self.budgets)

    def _layer_sizes(self, limits: Limits) -> list[int]:
        """The bytes that each block brings to its device. An output that is tied to the embedding may be held twice."""
        model, drafter = self.model, self.drafter
        sizes = [weight_bytes(block) + limits.nbytes(block.mixer.memory) for block in model.blocks]
        sizes[0] += weight_bytes(model.embedding, model.layer_inputs)
        sizes[-1] += (
            weight_bytes(model.embedding, model.norm, model.output) - model.embedding.nbytes
            if len(self.devices) == 1
            else weight_bytes(model.norm, model.output)
        )
        sizes[-1] += drafter.weight_bytes + drafter.state_bytes(limits) if drafter else 0
        return sizes

"""Places a model's layers on devices, and sizes the pool from the memory that is left."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import crosstie as ct
from crosstie.core.jit import costs
from crosstie.plugins.architectures.model import Model, weight_bytes
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.limits import Limits

SPARE_CONTEXTS = 3
"""The most that the pool has for keeping prefixes, beyond a context for each slot."""
_SHARE_OF_FREE = 4
"""Those take at most one part in this many of the memory that is left."""
_LARGEST_WITH_SPARE = 2**31 - 1
"""In bytes. No array grows past this for their sake."""
_MOST_SLOWING = 2
"""The pool shrinks rather than bring in a device that is more than this many times slower."""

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
        least = self._place(limits._replace(pool=whole))
        full = limits._replace(pool=limits.slots * whole)
        placement = self._suitable(full, least)
        if placement is None:
            pools = range(whole, full.pool, limits.page)
            fitting = bisect.bisect(pools, False, key=lambda pool: not self._suitable(full._replace(pool=pool), least))
            smaller = limits._replace(pool=pools[fitting - 1] if fitting else whole)
            return smaller, self._place(smaller)
        for spare in range(SPARE_CONTEXTS * whole, 0, -whole):
            larger = limits._replace(pool=full.pool + spare)
            with_margin = limits._replace(pool=full.pool + _SHARE_OF_FREE * spare)
            if self._allocates(larger, placement, _LARGEST_WITH_SPARE) and self._try(with_margin) == placement:
                return larger, placement
        return full, placement

    def _suitable(self, limits: Limits, least: Placement) -> Placement | None:
        """Its placement, if the devices can hold the state and none is much slower than those of `least`."""
        placement = self._try(limits)
        if placement is None or not self._allocates(limits, placement):
            return None
        for added in set(placement) - set(least):
            if _MOST_SLOWING * costs.weight_rate(added) < min(map(costs.weight_rate, least)):
                return None
        return placement

    def _allocates(self, limits: Limits, placement: Placement, largest: float = math.inf) -> bool:
        return all(
            math.prod(shape) * dtype.itemsize <= min(device.capabilities.max_allocation, largest)
            for block, device in zip(self.model.blocks, placement, strict=True)
            for memory in block.mixer.memory
            for shape, dtype in limits.arrays(memory)
        )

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

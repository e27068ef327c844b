"""Finds the variant and the program for a call, and makes those that are missing."""

import itertools
from collections.abc import Sequence
from typing import Any

from crosstie.core.errors import TraceError
from crosstie.core.forks import Guarded
from crosstie.core.jit.numbers import VaryingNumbers
from crosstie.core.jit.signatures import signature
from crosstie.core.jit.variants import Tracing, Variant
from crosstie.core.runtime.collecting import collecting_seldom
from crosstie.core.runtime.executor import Arguments, Program
from crosstie.core.tracing.scalars import FLOATS, Feed

_now = itertools.count().__next__


class Dispatcher(Guarded):
    """It keeps the `limit` variants that were called last."""

    def __init__(self, how: Tracing, limit: int) -> None:
        super().__init__()
        numbers = VaryingNumbers()
        self._how = how._replace(plan=lambda graph: how.plan(numbers.as_operands(graph)))
        self._limit = limit
        self._variants: dict[Any, Variant] = {}
        self._captured: set[int] = set()

    def clear(self) -> None:
        with self.lock:
            self._variants.clear()

    def variant(self, leaves: Sequence[Any], structure: Any) -> tuple[Variant, Arguments]:
        arguments = Arguments()
        key: Any = (structure, *signature(leaves, self._captured, arguments))
        fixed: set[int] = set()
        while True:
            try:
                variant = self._variants.get(key)
            except TypeError as error:
                raise TraceError(f"an argument that is not an array must be hashable: {error}") from None
            variant = variant or self._add(key, leaves, structure, arguments, fixed)
            if variant is None:
                return self.variant(leaves, structure)
            variant.used, feed = _now(), variant.feed
            if not feed.floats:
                return variant, arguments
            if (inputs := feed.values(leaves)) is not None:
                arguments.inputs = inputs
                return variant, arguments
            # It read some floats, so the variants for their other values are kept under longer keys.
            read = sorted(feed.read or feed.floats)
            fixed.update(read)
            key = (key, *((at, repr(leaves[at])) for at in read))

    def bind(self, leaves: Sequence[Any], structure: Any) -> tuple[Variant, Program, Arguments]:
        variant, arguments = self.variant(leaves, structure)
        variant.add_inputs(leaves, arguments.inputs)
        program = variant.bindings.program(arguments)
        # Loading a constant may have read a float.
        return self.bind(leaves, structure) if variant.feed.escaped else (variant, program, arguments)

    def _add(
        self, key: Any, leaves: Sequence[Any], structure: Any, arguments: Arguments, fixed: set[int]
    ) -> Variant | None:
        """None if the function turns out to close over one of its arguments, which changes the signature."""
        with self.lock, collecting_seldom():
            if key in self._variants:
                return self._variants[key]
            floats = {at: leaf for at, leaf in enumerate(leaves) if type(leaf) in FLOATS and at not in fixed}
            variant = self._trace(leaves, structure, arguments, floats)
            self._captured |= variant.captured
            if any(array.serial in variant.captured for array in arguments.arrays):
                return None
            if len(self._variants) >= self._limit:
                del self._variants[min(self._variants.items(), key=lambda entry: entry[1].used)[0]]
            self._variants[key] = variant
            return variant

    def _trace(self, leaves: Sequence[Any], structure: Any, arguments: Arguments, floats: dict[int, Any]) -> Variant:
        try:
            return Variant(self._how, leaves, structure, arguments, Feed(floats), fed=True)
        except Exception:
            if not floats:
                raise
        # Some code takes only a true float. A mistake of any other kind is simply raised again.
        return Variant(self._how, leaves, structure, arguments, Feed(floats), fed=False)

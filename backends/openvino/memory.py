"""Turns reads and writes of storages into the flow of values through a model.

A model never writes the device's memory, because OpenVINO would copy a whole cache to change one row of it. It reads
memory as that was at the launch and gives out each written value, which the host then puts in place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from crosstie.backends import Partition, Storage, View
from crosstie.backends.dtypes import DType, bf16, boolean, f16, f32, i8, i32, u8
from crosstie.backends.openvino import scalars, views
from crosstie.backends.openvino.library import Value, integers, op, ov, reshape, shape_of, spread, zeros

Made = TypeVar("Made")

ELEMENTS = {
    f32: ov.Type.f32,
    f16: ov.Type.f16,
    bf16: ov.Type.bf16,
    i32: ov.Type.i32,
    u8: ov.Type.u8,
    i8: ov.Type.i8,
    boolean: ov.Type.u8,
}


@dataclass(frozen=True)
class Feed:
    """An input of the model, and the memory that it shows."""

    parameter: Value
    source: NDArray[Any]


@dataclass(eq=False)
class Write:
    """`value` goes to `target`, or with `ids` to those of its rows. For f16 and bf16, an i32 value holds their bits."""

    target: View
    value: Value
    ids: Value | None = None
    unrounded: Value | None = None
    """The f32 form of a narrower value, which the host can round for itself."""
    rows_replaced: Value | None = None

    @property
    def output(self) -> Value:
        return self.value if self.unrounded is None else self.unrounded


def holds_bits(value: Value, dtype: DType) -> bool:
    return dtype in (f16, bf16) and value.get_element_type() == ov.Type.i32


def as_numbers(value: Value, dtype: DType) -> Value:
    return scalars.from_bits(value, dtype) if holds_bits(value, dtype) else value


class Memory:
    def __init__(self, partition: Partition, on_processor: bool = False) -> None:
        self.partition, self.on_processor = partition, on_processor
        self.feeds: list[Feed] = []
        self.constants: list[NDArray[Any]] = []
        """Arrays that the model reads in place. OpenVINO does not keep them alive."""
        self.writes: dict[Storage, list[Write]] = defaultdict(list)
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Share what every layer of a model would otherwise compute for itself."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def version(self, view: View) -> tuple[View, int]:
        """A key for what the view holds now."""
        return view, len(self.writes[view.storage])

    def pending(self, view: View) -> list[Write]:
        return [write for write in self.writes[view.storage] if write.target.overlaps(view)]

    def feed(self, source: NDArray[Any], element: Any) -> Value:
        self.feeds.append(Feed(op.parameter(list(source.shape), element), source))
        return self.feeds[-1].parameter

    def number(self, value: float, rank: int = 0) -> Value:
        """A float that the model is given as an input."""
        source = np.full((1,) * rank, value, np.float32)
        return self.once(("number", source.tobytes(), rank), lambda: self.feed(source, ov.Type.f32))

    def load(self, view: View, *, repeats: bool = True) -> Value:
        """The view in its compute type. Without `repeats`, a broadcast axis has one element."""
        narrow = views.without_repeats(view)

        def widened() -> Value:
            value = as_numbers(self._read(narrow, self.pending(view), bits=False), view.dtype)
            if view.dtype in (u8, i8, boolean):
                return scalars.cast(op.convert(value, ov.Type.i32), i32, view.dtype.compute)
            return value

        value = self.once(("load", self.version(narrow)), widened)
        return spread(value, view.shape) if repeats else value

    def fetch(self, view: View) -> Value:
        """The view in a form that keeps every bit, for an op that only moves it."""
        return spread(self._read(views.without_repeats(view), self.pending(view), bits=True), view.shape)

    def store(self, view: View, value: Value, source: DType = f32) -> None:
        """Write a value of the compute type `source`, which is broadcast and rounded to fit."""
        value = scalars.cast(value, source, view.dtype)
        if view.dtype in (u8, i8, boolean):
            wide = spread(value, view.shape)
            self.put(view, op.convert(scalars.cast(wide, view.dtype.compute, i32), ELEMENTS[view.dtype]))
            # OpenVINO converts integers one at a time, so a reader of the same view is spared the way there and back.
            self._made["load", self.version(view)] = wide
        else:
            self.put(view, spread(value, view.shape))

    def put(self, view: View, value: Value, ids: Value | None = None, unrounded: Value | None = None) -> None:
        """Write a value that is already in its stored form."""
        writes = self.writes[view.storage]
        padded = _padded(writes[-1], view, value) if writes and ids is None else None
        writes.append(padded or Write(view, value, ids, unrounded))

    def results(self) -> list[Write]:
        """The writes that must reach memory, in order."""
        kept = []
        for storage, writes in self.writes.items():
            replacing = (place for place, write in enumerate(writes) if write.ids is None and write.target.whole)
            kept += writes[max(replacing, default=0) :] if storage in self.partition.live_out else []
        return kept

    def _at_launch(self, view: View, bits: bool) -> Value:
        narrow = view.dtype in (f16, bf16)
        element = (ov.Type.i32 if bits else ov.Type.f32) if narrow else ELEMENTS[view.dtype]
        if view.storage not in self.partition.live_in:
            return zeros(view.shape, element)
        parameter = self.feed(self.partition.numpy(view), ov.Type.u16 if narrow and bits else ELEMENTS[view.dtype])
        return op.convert(parameter, element) if narrow else parameter

    def _read(self, view: View, writes: list[Write], bits: bool) -> Value:
        if not writes:
            return self.once(("launch", view, bits), lambda: self._at_launch(view, bits))
        last = writes[-1].target
        if last == view:
            return self._written(writes[-1])
        if last.contiguous and last.span[0] <= view.span[0] and view.span[1] <= last.span[1]:
            return views.viewed(self._written(writes[-1]), view._replace(offset=view.offset - last.offset))
        return self._assembled(view, writes, bits)

    def _written(self, write: Write) -> Value:
        """All of the write's target, once it is done."""
        if write.ids is None:
            return write.value
        if write.rows_replaced is None:
            target, history = write.target, self.writes[write.target.storage]
            earlier = [each for each in history[: history.index(write)] if each.target.overlaps(target)]
            old, new = _alike([self._read(target, earlier, holds_bits(write.value, target.dtype)), write.value], target)
            rows = target.shape[0]
            # Ids outside the target go to a spare row.
            padded = op.concat([old, zeros((1, *target.shape[1:]), old.get_element_type())], 0)
            ids = scalars.pick(scalars.within(write.ids, rows), write.ids, integers(rows))
            updated = op.scatter_update(padded, ids, new, integers(0))
            write.rows_replaced = op.slice(updated, integers([0]), integers([rows]), integers([1]))
        return write.rows_replaced

    def _assembled(self, view: View, writes: list[Write], bits: bool) -> Value:
        """A view that several writes, and perhaps what was there before, each give part of."""
        wanted = views.cells_of(view)
        sources, pieces, filled = np.full(wanted.size, -1), [], 0
        for write in reversed(writes):
            cells = views.cells_of(write.target)
            order = np.argsort(cells, kind="stable")
            places = order[np.searchsorted(cells, wanted, sorter=order).clip(max=cells.size - 1)]
            found = (cells[places] == wanted) & (sources < 0)
            if found.any():
                sources[found] = filled + places[found]
                pieces.append(self._written(write))
                filled += cells.size
        if (sources < 0).any():
            sources = np.where(sources < 0, filled + np.arange(wanted.size), sources)
            pieces.append(self._read(view, [], bits))
        value = views.gathered(_alike(pieces, view), sources)
        return value if shape_of(value) == view.shape else reshape(value, view.shape)


def _padded(fill: Write, view: View, value: Value) -> Write | None:
    """Both writes as one, where the first fills an array with a number and the second puts a block inside it."""
    whole, made = fill.target, fill.value
    if (
        fill.ids is not None
        or not whole.whole
        or (view.dtype, whole.dtype, len(view.shape)) != (f32, f32, len(whole.shape))
    ):
        return None
    if any(n > 1 and ours != theirs for n, ours, theirs in zip(view.shape, view.strides, whole.strides, strict=True)):
        return None
    if not isinstance(made, ov.Node) or made.get_type_name() != "Broadcast" or shape_of(made.input_value(0)):
        return None
    before = np.array(np.unravel_index(view.offset // f32.itemsize, whole.shape))
    after = np.subtract(whole.shape, view.shape) - before
    if after.min() < 0:
        return None
    return Write(whole, op.pad(value, integers(before), integers(after), "constant", made.input_value(0)))


def _alike(values: list[Value], view: View) -> list[Value]:
    if all(holds_bits(value, view.dtype) for value in values):
        return values
    return [as_numbers(value, view.dtype) for value in values]

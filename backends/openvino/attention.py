"""Attention over a cache. The host shows the model only the live cells, so the cost follows the context."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.backends import Node, View
from crosstie.backends.dtypes import f16
from crosstie.backends.openvino import scalars
from crosstie.backends.openvino.library import Value, floats, integers, op, ov, reshape, shape_of, shared
from crosstie.backends.openvino.memory import ELEMENTS, Memory, Write, as_numbers
from crosstie.backends.ops import OverCache

CELL_STEP, STEPS_TO_DOUBLE = 64, 16
"""A window grows in steps that widen with it, since OpenVINO prepares and keeps kernels for every shape."""
RUNS = 8
"""A window's length is a multiple of this, so that its cells can be shared among threads."""
MAX_SPREAD_QUERIES = 16
MAX_TOKENS_IN_RUNS = 8
_HIDDEN = -3e38


def _visible(cells: NDArray[Any], positions: NDArray[Any], window: int) -> NDArray[np.bool_]:
    cells, last = cells[:, None, :], positions[:, :, None]
    return (cells <= last) & (cells > last - window) if window else cells <= last


@dataclass
class Window:
    """The cells that one step's queries can see, in every cache that is read with the same pages and positions.

    Its last cell is hidden from them all, and takes the new rows that belong elsewhere.
    """

    pages: Value
    positions: Value
    width: int
    page_count: int
    page: int
    pitch: int
    """The cells from the start of one page to that of the next."""
    context: int
    caches: list[tuple[Value, NDArray[Any]]] = field(default_factory=list)
    """Each as rows of cells."""

    def __post_init__(self) -> None:
        sequences, tokens = shape_of(self.positions)
        self.seen = op.parameter([sequences, tokens, -1], ov.Type.boolean)
        self.bounds = op.parameter([4, sequences, 1, 1], ov.Type.i32)
        """For each sequence: the window's first cell, the first and the last that are seen, and the window's length."""
        self._shown: tuple[Any, ...] = ()
        self._arrays: list[NDArray[Any]] = []
        self._bound: list[NDArray[Any]] = []
        """Kept while the model may read them."""

    @property
    def parameters(self) -> list[Value]:
        return [self.seen, self.bounds, *(parameter for parameter, _ in self.caches)]

    def show(self, pages: NDArray[Any], positions: NDArray[Any], request: Any, first: int) -> None:
        """Bind the request's inputs from `first` on, for this launch. The caches' stay if they have not moved."""
        sequences, positions = len(positions), positions.astype(np.int64)
        pages = pages.reshape(sequences, -1).clip(0, self.page_count - 1).astype(np.int64)
        starts = np.zeros(sequences, np.int64)
        if self.width:
            earliest = positions.min(axis=1, where=positions >= 0, initial=self.context - 1)
            starts = np.maximum(earliest + 1 - self.width, 0) // CELL_STEP * CELL_STEP
        needed = max(int((np.minimum(positions.max(axis=1), self.context - 1) - starts).max()), 0) + 2
        room = (self.context - int(starts[0])) // RUNS * RUNS
        step = max(CELL_STEP, 2 ** (needed.bit_length() - 1) // STEPS_TO_DOUBLE)
        length = max(min(-(-needed // step) * step, room), -(-needed // RUNS) * RUNS)
        cells = starts[:, None] + np.arange(length)
        seen = _visible(cells, positions, self.width) & (cells < self.context)[:, None]
        live, cells = np.logical_or.reduce(seen, axis=1), np.minimum(cells, self.context - 1)
        rows = np.take_along_axis(pages, cells // self.page, 1) * self.pitch + cells % self.page
        lowest, highest = cells.min(1, where=live, initial=self.context), cells.max(1, where=live, initial=-1)
        bounds = np.array([starts, lowest, highest, np.full(sequences, length)], np.int32)[..., None, None]
        start = self._in_one_run(rows[0], live[0]) if sequences == 1 and starts[0] + length <= self.context else None
        shown = (length, start)
        # Until all is bound, an interrupt must leave nothing to reuse.
        fresh, self._shown = shown != self._shown, ()
        if fresh:
            self._arrays = [
                np.empty((sequences, length, *cache.shape[1:]), cache.dtype)
                if start is None
                else cache[None, start : start + length]
                for _, cache in self.caches
            ]
        if start is None:
            for array, (_, cache) in zip(self._arrays, self.caches, strict=True):
                cache.take(rows, axis=0, out=array, mode="clip")
        arrays = [seen, bounds, *(self._arrays if fresh else [])]
        self._bound = arrays
        for index, (array, parameter) in enumerate(zip(arrays, self.parameters, strict=False), first):
            request.set_input_tensor(index, shared(array, parameter.get_element_type()))
        self._shown = shown

    def _in_one_run(self, rows: NDArray[Any], live: NDArray[np.bool_]) -> int | None:
        """The row from which the caches can be shown where they lie, if there is one."""
        anchor = int(live.argmax())
        start = int(rows[anchor]) - anchor
        if self.pitch == self.page:
            inside = 0 <= start <= self.page_count * self.page - len(rows)
        else:
            inside = self.context == self.page
        return start if inside and (rows == start + np.arange(len(rows)))[live].all() else None


def _pitch(cache: View) -> int | None:
    cell = cache.nbytes // (cache.shape[0] * cache.shape[1])
    pitch, rest = divmod(cache.strides[0], cell) if cache.shape[0] > 1 else (cache.shape[1], 0)
    return pitch if pitch >= cache.shape[1] and not rest else None


def _first_row(cache: View, write: Write) -> int | None:
    """The row of the write's target that is the cache's first cell, if the write replaces whole cells."""
    target, cell = write.target, cache.nbytes // (cache.shape[0] * cache.shape[1])
    if write.ids is None or not target.contiguous or target.nbytes != target.shape[0] * cell:
        return None
    first, rest = divmod(cache.offset - target.offset, cell)
    return None if rest else first


def _can_be_windowed(cache: View, memory: Memory) -> bool:
    return (
        cache.storage in memory.partition.live_in
        and cache._replace(shape=cache.shape[1:], strides=cache.strides[1:]).contiguous
        and memory.partition.numpy(cache).flags.writeable
        and all(_first_row(cache, write) is not None for write in memory.pending(cache))
    )


def _live_cells(cache: View, window: Window, memory: Memory, is_keys: bool) -> Value:
    """The window's part of a cache, with the rows that this launch has written so far.

    A hidden key's score is masked. A hidden value is only multiplied by 0, so the spare cell must not take a NaN.
    """
    sequences, cell = shape_of(window.positions)[0], cache.shape[2:]
    parameter = op.parameter([sequences, -1, *cell], ELEMENTS[cache.dtype])
    pages = memory.partition.numpy(cache)
    shape = ((window.page_count - 1) * window.pitch + window.page, *cell)
    strides = (pages[0, 0].nbytes, *pages.strides[2:])
    window.caches.append((parameter, np.lib.stride_tricks.as_strided(pages, shape, strides)))
    cells = op.convert(parameter, ov.Type.f32)
    for write in memory.pending(cache):
        where = (id(window), id(write.ids), write.target.shape[0], _first_row(cache, write))
        places, inside = memory.once(where, lambda: _places(window, write.ids, *where[2:]))  # noqa: B023
        # Full rounding, with its subnormals and overflow, would take ten more kernels for each write.
        rounds = cache.dtype is f16 and write.unrounded is not None
        rows = scalars.leading_bits(write.unrounded, f16) if rounds else as_numbers(write.value, cache.dtype)
        rows = reshape(rows, (1, -1, *cell))
        rows = rows if is_keys and sequences == 1 else op.select(inside, rows, floats(0))
        if sequences == 1:
            cells = op.scatter_update(cells, reshape(places, (-1,)), rows, integers(1))
        else:
            cells = op.scatter_update(reshape(cells, (-1, *cell)), places, rows, integers(0))
            cells = reshape(cells, (sequences, -1, *cell))
    return cells


def _places(window: Window, ids: Value, rows: int, first: Any) -> tuple[Value, Value]:
    """For each sequence and written row, its cell among all of the window's, and whether it belongs there."""
    sequences, count = shape_of(window.positions)[0], shape_of(ids)[0]
    start, lowest, highest, length = (op.gather(window.bounds, integers(row), integers(0)) for row in range(4))
    pages = reshape(scalars.clamp(window.pages, window.page_count), (sequences, 1, -1))
    # These are [sequences, rows, pages].
    within = op.subtract(
        reshape(ids, (1, count, 1)), op.add(op.multiply(pages, integers(window.pitch)), integers(first))
    )
    cell = op.add(within, integers(np.arange(0, window.context, window.page)))
    found = op.logical_and(scalars.within(within, window.page), reshape(scalars.within(ids, rows), (1, count, 1)))
    found = op.logical_and(found, op.logical_and(op.greater_equal(cell, lowest), op.less_equal(cell, highest)))
    places = scalars.pick(found, op.subtract(cell, start), op.subtract(length, integers(1)))
    places = op.add(places, op.multiply(length, integers(np.arange(sequences)[:, None, None])))
    inside = op.reduce_logical_or(found, integers(2))
    return op.reduce_min(places, integers(2)), reshape(inside, (sequences, count, 1, 1))


def _attend(q: Value, keys: Value, values: Value, seen: Value, runs: int, memory: Memory) -> Value:
    """q is [sequences, tokens, key heads, group, size], the cells [sequences, length, key heads, size].

    The products take the cells in `runs` equal runs. OpenVINO shares out an op's outer axis, so each thread then reads
    the cells that it has just widened, which may otherwise lie in another core's cache.
    """
    sequences, tokens, key_heads, group, size = shape = shape_of(q)
    is_spread = tokens * key_heads * group <= MAX_SPREAD_QUERIES
    repeats = key_heads * group if is_spread else group
    rows = (tokens * repeats,) if is_spread else (key_heads, tokens * group)

    def per_query() -> Value:
        each = op.gather(seen, integers(np.arange(tokens).repeat(repeats)), integers(1)) if tokens > 1 else seen
        return each if is_spread else op.unsqueeze(each, integers(1))

    def mixed(scores: Value, cells: Value) -> Value:
        """Of scores [sequences, *rows, length] and cells whose first axis counts the runs of every sequence."""
        mask = memory.once((id(seen), repeats, is_spread), per_query)
        weights = op.softmax(op.select(mask, scores, floats(_HIDDEN)), -1)
        if runs == 1:
            return op.matmul(weights, cells, False, False)
        order = [len(rows), *range(len(rows)), len(rows) + 1]
        weights = op.transpose(reshape(weights, (*rows, runs, -1)), integers(order))
        return op.reduce_sum(op.matmul(weights, cells, False, False), integers(0))

    if is_spread:
        # With zeros for the other heads, a few queries can read whole cells, which saves transposing the cache.
        own, width = (
            ov.op.Constant(np.eye(key_heads, dtype=bool).reshape(1, key_heads, 1, key_heads, 1)),
            key_heads * size,
        )
        queries = op.select(own, reshape(q, (-1, key_heads, group, 1, size)), floats(0))
        scores = op.matmul(*(reshape(each, (sequences, -1, width)) for each in (queries, keys)), False, True)
        every = reshape(mixed(scores, reshape(values, (sequences * runs, -1, width))), (sequences, -1, size))
        wanted = np.arange(tokens * repeats) * key_heads + np.arange(tokens * repeats) // group % key_heads
        return reshape(op.gather(every, integers(wanted), integers(1)), shape)
    queries = reshape(op.transpose(q, integers([0, 2, 1, 3, 4])), (sequences, *rows, size))
    keys, values = (
        op.transpose(reshape(cells, (sequences * runs, -1, key_heads, size)), integers([0, 2, 1, 3]))
        for cells in (keys, values)
    )
    scores = op.matmul(queries, keys, False, True)
    if runs > 1:
        scores = reshape(op.transpose(scores, integers([1, 2, 0, 3])), (1, *rows, -1))
    by_head = reshape(mixed(scores, values), (sequences, key_heads, tokens, group, size))
    return op.transpose(by_head, integers([0, 2, 1, 3, 4]))


def parameters_of(*values: Value) -> list[Value]:
    """The inputs that the values depend on."""
    found, waiting = {}, [value.get_node() if isinstance(value, ov.Output) else value for value in values]
    while waiting:
        node = waiting.pop()
        if node.get_instance_id() not in found:
            found[node.get_instance_id()] = node
            waiting += [source.get_node() for source in node.input_values()]
    return [node for node in found.values() if node.get_type_name() == "Parameter"]


def cached_attention(node: Node, memory: Memory, windows: list[Window] | None) -> Value:
    """`windows` gains the one that the node needs. It is None on a device whose shapes must be static."""
    assert isinstance(node.op, OverCache)
    q, keys, values, pages, positions = node.inputs
    (page_count, page, key_heads, size), context, pitch = keys.shape, node.op.context(node), _pitch(keys)
    width = node.op.window
    key = (memory.version(pages), memory.version(positions), width, page_count, page, pitch)

    def new_window() -> Window | None:
        assert pitch
        window = Window(memory.load(pages), memory.load(positions), width, page_count, page, pitch, context)
        if windows is None or not all(
            each.partial_shape.is_static for each in parameters_of(window.pages, window.positions)
        ):
            return None
        windows.append(window)
        return window

    def whole_mask() -> Value:
        cells, last = integers(np.arange(context)), op.unsqueeze(memory.load(positions), integers(2))
        seen = op.less_equal(cells, last)
        return op.logical_and(seen, op.greater(cells, op.subtract(last, integers(width)))) if width else seen

    windowed = pitch and pitch == _pitch(values) and _can_be_windowed(keys, memory) and _can_be_windowed(values, memory)
    if windowed and (window := memory.once(("window", key), new_window)):
        seen = window.seen
        caches = [_live_cells(keys, window, memory, is_keys=True), _live_cells(values, window, memory, is_keys=False)]
        # Several sequences are shared out as they are, and a prompt has too many scores to reorder.
        runs = RUNS if q.shape[0] == 1 and q.shape[1] <= MAX_TOKENS_IN_RUNS else 1
    else:
        runs = 1
        chosen, seen = scalars.clamp(memory.load(pages), page_count), memory.once(("mask", key), whole_mask)
        shape = (q.shape[0], context, key_heads, size)
        caches = [reshape(op.gather(memory.load(cache), chosen, integers(0)), shape) for cache in (keys, values)]
    scaled = op.multiply(memory.load(q), floats(node.op.scale))
    grouped = reshape(scaled, (*q.shape[:2], key_heads, q.shape[2] // key_heads, size))
    mixed = _attend(grouped, caches[0], caches[1], seen, runs, memory)
    sees = memory.once(
        (id(seen), "any"), lambda: reshape(op.reduce_logical_or(seen, integers(2)), (*q.shape[:2], 1, 1))
    )
    return op.select(sees, reshape(mixed, q.shape), floats(0))

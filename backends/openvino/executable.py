"""A partition as one compiled model, bound to the device's memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.backends import Executable, Partition
from crosstie.backends.dtypes import bf16, boolean, to_stored
from crosstie.backends.openvino.attention import Window, cached_attention, parameters_of
from crosstie.backends.openvino.library import Value, op, ov, reshape, shape_of, shared
from crosstie.backends.openvino.lowering import lower
from crosstie.backends.openvino.memory import Feed, Memory, Write, holds_bits
from crosstie.backends.ops import OverCache

Compiler = Callable[[Any], Any]
Array = NDArray[Any]
MIN_BUNDLE, MAX_BUNDLED_SIZE = 4, 2**13


def _bundles(values: Sequence[Value]) -> list[list[int]]:
    """The values of each output. An output costs more than copying a small value, so the layers' new rows share one."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        shape = shape_of(value)
        is_small = value.get_element_type() == ov.Type.f32 and 0 < math.prod(shape) <= MAX_BUNDLED_SIZE
        alike[shape if is_small else index].append(index)
    bundles = [each for each in alike.values() if len(each) >= MIN_BUNDLE]
    return bundles + [[index] for each in alike.values() if len(each) < MIN_BUNDLE for index in each]


class _Request:
    """A compiled model that computes `values` into `arrays`."""

    def __init__(
        self, values: Sequence[Value], feeds: Sequence[Feed], late: Sequence[Value], compiler: Compiler
    ) -> None:
        """`late` are the first inputs, which the caller binds."""
        bundles = _bundles(values)
        outputs = [
            op.concat([reshape(values[index], (-1,)) for index in bundle], 0) if bundle[1:] else values[bundle[0]]
            for bundle in bundles
        ]
        model = ov.Model([op.result(value) for value in outputs], [*late, *(feed.parameter for feed in feeds)])
        self.compiled = compiler(model)
        self.request = self.compiled.create_infer_request()
        self._feeds = list(feeds)  # OpenVINO does not keep the arrays that it reads alive
        self._staged: list[tuple[Array, Array]] = []
        for index, feed in enumerate(feeds, len(late)):
            array = feed.source
            # OpenVINO's own strided tensors damaged the heap when they were inputs, so the host makes them dense.
            if not (array.flags.c_contiguous and array.flags.writeable):
                array = np.empty(array.shape, array.dtype)
                self._staged.append((array, feed.source))
            self.request.set_input_tensor(index, shared(array, feed.parameter.get_element_type()))
        arrays: list[Array] = [tensor.data for tensor in self.request.output_tensors]
        # An input that passes straight through shares its memory with the output, and may be written before it is used.
        self._detached: list[tuple[Array, Array]] = []
        for index, array in enumerate(arrays):
            if any(np.may_share_memory(array, feed.source) for feed in feeds):
                arrays[index] = np.empty_like(array)
                self._detached.append((arrays[index], array))
        parts = {
            index: array.reshape(len(bundle), *shape_of(values[index]))[place, ...]
            for bundle, array in zip(bundles, arrays, strict=True)
            for place, index in enumerate(bundle)
        }
        self.arrays = [parts[index] for index in range(len(values))]

    def run(self) -> None:
        for array, source in self._staged:
            array[...] = source
        self.request.infer(share_outputs=True)
        for array, source in self._detached:
            array[...] = source


class _Placement:
    """Moves one written value from the model's output to where it belongs."""

    def __init__(self, write: Write, partition: Partition, value: Array) -> None:
        self.target, self.value = partition.numpy(write.target), value
        is_bits = holds_bits(write.value, write.target.dtype)
        self._to_bf16 = write.target.dtype is bf16 and not is_bits
        if is_bits or write.target.dtype is boolean:
            self.target = self.target.view(np.uint16 if is_bits else np.uint8)

    def run(self, rows: Any, chosen: Any) -> None:
        value = self.value[chosen]
        self.target[rows] = to_stored(value, bf16) if self._to_bf16 else value


def _inside(ids: Array, length: int) -> tuple[Any, Any]:
    """The rows to write, and which of the values go there."""
    if len(ids) == 1 and 0 <= (row := int(ids[0])) < length:
        return slice(row, row + 1), ...
    inside = (ids >= 0) & (ids < length)
    return (ids, ...) if inside.all() else (ids[inside], inside)


class Model(Executable):
    def __init__(
        self, partition: Partition, compiler: Compiler, dynamic_shapes: bool, on_processor: bool = False
    ) -> None:
        self._partition, memory = partition, Memory(partition, on_processor)
        self._windows: list[Window] = []
        for node in partition.nodes:
            if isinstance(node.op, OverCache):
                memory.put(node.outputs[0], cached_attention(node, memory, self._windows if dynamic_shapes else None))
            else:
                lower(node, memory)
        writes, self._constants = memory.results(), memory.constants
        values = {id(value): value for write in writes for value in (write.output, write.ids) if value is not None}
        late = [parameter for window in self._windows for parameter in window.parameters]
        self.main = _Request(list(values.values()), memory.feeds, late, compiler) if writes else None
        arrays = dict(zip(values, self.main.arrays if self.main else (), strict=True))
        self._placements = [
            (_Placement(write, partition, arrays[id(write.output)]), arrays.get(id(write.ids))) for write in writes
        ]
        self._bounds: list[_Request] = []
        self._indices = [
            [self._known_early(value, memory.feeds, compiler) for value in (window.pages, window.positions)]
            for window in self._windows
        ]

    def _known_early(self, value: Value, feeds: Sequence[Feed], compiler: Compiler) -> Array:
        """An array that holds the value before the model runs: its memory, or the output of a small model."""
        for feed in feeds:
            if feed.parameter is value:
                return feed.source
        needed = {parameter.get_instance_id() for parameter in parameters_of(value)}
        feeds = [feed for feed in feeds if feed.parameter.get_instance_id() in needed]
        self._bounds.append(_Request([value], feeds, [], compiler))
        return self._bounds[-1].arrays[0]

    def launch(self) -> None:
        if self.main is None:
            return
        for request in self._bounds:
            request.run()
        first = 0
        for window, (pages, positions) in zip(self._windows, self._indices, strict=True):
            window.show(pages, positions, self.main.request, first)
            first += len(window.caches) + 2
        self.main.run()
        rows: dict[tuple[int, int], tuple[Any, Any]] = {}
        with np.errstate(all="ignore"):
            for placement, ids in self._placements:
                if ids is None:
                    placement.run(..., ...)
                    continue
                key = id(ids), len(placement.target)
                if key not in rows:
                    rows[key] = _inside(ids, key[1])
                placement.run(*rows[key])

"""Turns a partition into the driver calls of its graph, with what can only be decided for all nodes together."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from crosstie.backends import FASTEST_COPY, Buffer, Device, Node, Partition, Region, Role, Storage, View, generator
from crosstie.backends.cuda import matmul, matvec, tiles
from crosstie.backends.cuda.builder import Launch, Scratch, Setting
from crosstie.backends.cuda.products import distinct_rows
from crosstie.backends.cuda.variants import Variants
from crosstie.backends.ops import Linear, TopK

_RUNS = {"tiled_matvec": matvec.RUN, "tiled_matmul": matmul.RUN}


class Pointer(NamedTuple):
    """A parameter that holds an address inside a storage, and is rewritten when that moves."""

    cell: ctypes.c_uint64
    storage: Storage
    offset: int


class KernelCall(NamedTuple):
    name: str
    source: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: Sequence[Any]
    """ctypes values."""
    starts_early: bool = False
    """It may start before the previous kernel has ended."""
    pointers: Sequence[Pointer] = ()
    """Every address of a storage among its parameters."""


class DriverCopy(NamedTuple):
    pointers: Sequence[Pointer]
    """The source and the target."""
    shape: generator.Pitched


Call = KernelCall | DriverCopy


class Binder:
    def __init__(self, device: Device, variants: Variants, partition: Partition) -> None:
        self._device, self._variants, self._partition = device, variants, partition
        self.buffers: list[Buffer] = []
        """Scratch memory, which must outlive the calls."""
        self._scratch: dict[str, int] = {}

    def calls(self) -> list[list[Call]]:
        """For each node."""
        nodes, chip = [self._settled(node) for node in self._partition.nodes], self._variants.chip
        setting = Setting(chip, self._variants.generator.prelude, self._narrowed(), matmul.grouped(nodes, chip))
        tuned = [each.build(node, setting) if (each := self._variants.tuned(node)) else () for node in nodes]
        self._allocate_scratch(launch for own in tuned for launch in own)
        calls: list[list[Call]] = []
        written = None
        for node, own in zip(nodes, tuned, strict=True):
            calls.append([])
            outputs = [self._span(view) for view in node.outputs]
            if node.kernel == "driver":
                calls[-1].append(self._driver_copy(node))
                written = None
                continue
            for launch in own or self._variants.generator.launches(node):
                if isinstance(launch, Launch):
                    call, early = self._tuned_call(launch), launch.early
                else:
                    call, early = self._generated_call(launch), ()
                safe = not early or (written is not None and not _overlap(map(self._span, early), written))
                calls[-1].append(call._replace(starts_early=safe and setting.chip.overlaps_launches))
                written = outputs
        return calls

    def _settled(self, node: Node) -> Node:
        """A graph cannot move the driver's copy, so an array that comes in or goes out is copied by a kernel."""
        partition, kernels = self._partition, self._variants.generator
        outside = (view.storage in partition.live_in or view.storage in partition.live_out for view in node.views)
        if node.kernel == FASTEST_COPY and any(outside):
            return replace(node, kernel=kernels.copy_kernels(node)[0])
        return kernels.settled(node)

    def _narrowed(self) -> dict[Storage, int]:
        """The temporaries that only tuned kernels write and only tuned products read, which need no pass to narrow."""
        writes: dict[Storage, list[bool]] = defaultdict(list)
        reads: dict[Storage, set[int | None]] = defaultdict(set)
        for node in self._partition.nodes:
            tuned = self._variants.tuned(node) is not None
            for index, view in enumerate(node.outputs):
                finished = index == 0 or isinstance(node.op, Linear)
                in_units = view.contiguous and view.offset % (tiles.UNIT * view.dtype.itemsize) == 0
                writes[view.storage].append(tuned and finished and in_units and not isinstance(node.op, TopK))
            normed = isinstance(node.op, Linear) and node.op.eps is not None
            for index, view in enumerate(node.inputs):
                fits = index == 0 and not normed and node.kernel in _RUNS and distinct_rows(view).whole
                reads[view.storage].add(_RUNS[node.kernel] if fits and view.shape[-1] % tiles.UNIT == 0 else None)
        outside = self._partition.live_in | self._partition.live_out
        return {
            storage: run
            for storage, (run, *others) in reads.items()
            if run and not others and writes[storage] and all(writes[storage])
            if storage.role is Role.TEMPORARY and storage not in outside
        }

    def _allocate_scratch(self, launches: Iterable[Launch]) -> None:
        sizes: dict[str, int] = defaultdict(int)
        for scratch in (each for launch in launches for each in launch.arguments if isinstance(each, Scratch)):
            sizes[scratch.name] = max(sizes[scratch.name], scratch.nbytes)
        for name, nbytes in sizes.items():
            self.buffers.append(self._device.allocate(nbytes))
            self._scratch[name] = self._device.address(self.buffers[-1])
            if name == "arrivals":
                self._device.upload(np.zeros(nbytes, np.uint8), Region(self.buffers[-1], 0, nbytes))

    def _address(self, target: View | Scratch) -> int:
        if isinstance(target, Scratch):
            return self._scratch[target.name]
        buffer, offset = self._partition.locate(target)
        return self._device.address(buffer) + offset

    def _span(self, view: View) -> tuple[int, int]:
        start, (low, high) = self._address(view) - view.offset, view.span
        return start + low, start + high

    def _tuned_call(self, launch: Launch) -> KernelCall:
        arguments = (ctypes.c_uint64 * len(launch.arguments))(*map(self._address, launch.arguments))
        cells = (ctypes.c_uint64.from_buffer(arguments, 8 * place) for place in range(len(arguments)))
        call = KernelCall(launch.name, launch.source, launch.grid, launch.threads, launch.shared_bytes, [arguments])
        return call._replace(pointers=self._pointers(cells, launch.arguments))

    def _pointers(self, cells: Iterable[ctypes.c_uint64], targets: Iterable[View | Scratch]) -> list[Pointer]:
        return [
            Pointer(cell, target.storage, target.offset)
            for cell, target in zip(cells, targets, strict=True)
            if isinstance(target, View) and target.storage is not generator.SCRATCH
        ]

    def _generated_call(self, launch: generator.Launch) -> KernelCall:
        bounds, kernel = self._variants.generator.locate(launch, self._partition), launch.kernel
        views = [argument.view for argument in launch.arguments]
        self.buffers += [b.buffer for b, view in zip(bounds, views, strict=True) if view.storage is generator.SCRATCH]
        addresses = [ctypes.c_uint64(self._device.address(bound.buffer) + bound.offset) for bound in bounds]
        numbers = map(ctypes.c_int64 if kernel.wide else ctypes.c_int32, launch.parameters)
        source = self._variants.generator.unit([kernel])
        call = KernelCall(kernel.name, source, launch.grid, kernel.threads, 0, [*addresses, *numbers])
        return call._replace(pointers=self._pointers(addresses, views))

    def _driver_copy(self, node: Node) -> DriverCopy:
        shape = generator.pitched(node)
        assert shape is not None
        return DriverCopy(self._pointers((ctypes.c_uint64(self._address(v)) for v in node.views), node.views), shape)


def _overlap(spans: Iterable[tuple[int, int]], others: Sequence[tuple[int, int]]) -> bool:
    return any(max(low, other_low) < min(high, other_high) for low, high in spans for other_low, other_high in others)

"""Weights in the layout of kernels/tiles.h."""

import json
import math
import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from crosstie import OutOfMemory
from crosstie.backends import Buffer, Constant, Shape, View, dense_strides, system
from crosstie.backends.cpu.compiler import Symbol, tuned
from crosstie.backends.cpu.pool import Pool, Steps
from crosstie.backends.cpu.products import Axes, Factor
from crosstie.backends.cpu.steps import Binding, Field, Step, raw_array
from crosstie.backends.dtypes import ELEMENT_TYPES, DType, f32, u8
from crosstie.backends.generator import ceil_div, round_up

RUN = 32
HUGE_PAGE = 2 << 20
SLAB_BYTES = 16 * HUGE_PAGE
SLICE_BYTES = 16 << 20


def layout_name(lanes: int) -> str:
    return f"tiles of {lanes}"


def format_of(dtype: DType) -> Symbol:
    file = "quantised.c" if dtype.quantised else "floats.c"
    return Symbol("format", f'#define FORMAT_{dtype.name.upper()}\n#include "{file}"')


def _tiled_strides(shape: Shape, dtype: DType, lanes: int) -> Shape:
    """Rows are padded to whole tiles, and float columns to whole runs."""
    return dense_strides((*shape[:-2], round_up(shape[-2], lanes), round_up(shape[-1], RUN)), dtype)


def packs_tightly(view: View, lanes: int) -> bool:
    """Whether padding to tiles adds little. A matrix that is very narrow either way stays as it is."""
    rows, columns = view.shape[-2:]
    return round_up(rows, lanes) * round_up(columns, RUN) <= 1.25 * rows * columns


def _in_words(factor: Factor) -> tuple[Shape, DType]:
    """The matrices that a factor's tiles hold. Four bytes of the depth are packed as one f32 would be."""
    batch, own, depth = factor.shape
    return ((batch, own, ceil_div(depth, 4)), f32) if factor.dtype.itemsize == 1 else (factor.shape, factor.dtype)


def tiles_tightly(factor: Factor, storage_bytes: int, lanes: int) -> bool:
    """As `packs_tightly`. A view that repeats its cells would grow too."""
    shape, dtype = _in_words(factor)
    return shape[0] * _tiled_strides(shape, dtype, lanes)[0] <= 1.25 * min(
        math.prod(factor.shape) * factor.dtype.itemsize, storage_bytes
    )


def tiled_axes(factor: Factor, lanes: int) -> tuple[Axes, Axes, Axes]:
    """Its batch, its own axes and its depth, once it is in tiles."""
    shape, dtype = _in_words(factor)
    (matrix, row, size), count = _tiled_strides(shape, dtype, lanes), ceil_div(shape[1], lanes)
    return ((shape[0], matrix),), ((count, row * lanes), (lanes, size)), ((shape[2], size * lanes),)


def layout_of(view: View, factor: Factor, lanes: int) -> str:
    """The tiles of a view of a constant. A float matrix that is taken as it lies shares them with `Linear`."""
    if view.whole_constant and view.dtype.floating and factor.shape == (1, *view.shape):
        return layout_name(lanes)
    return (
        f"{layout_name(lanes)} of {json.dumps([view.dtype.name, view.offset, factor.batch, factor.own, factor.depth])}"
    )


def _matrices(constant: Constant, description: str) -> tuple[NDArray[np.uint8], Shape, Shape, DType]:
    """The view that `layout_of` described, with three axes: its data, shape, strides and type."""
    name, offset, *groups = json.loads(description)
    dtype = next(each for each in ELEMENT_TYPES if each.name == name)
    lengths, strides = zip(*(axis for axes in groups for axis in axes), strict=True)
    cells = np.ndarray(lengths, dtype.stored_as, constant.bytes().reshape(-1).data, offset, strides)
    data = cells.reshape([math.prod(length for length, _ in axes) for axes in groups])
    if dtype.itemsize == 1:
        signed = data.view(np.uint8) ^ np.uint8(128 if dtype is u8 else 0)
        data = np.ascontiguousarray(np.pad(signed, [(0, 0), (0, 0), (0, -data.shape[2] % 4)])).view(np.uint32)
        dtype = f32
    return data, data.shape, data.strides, dtype


def weights_fields(view: View, binding: Binding) -> list[Field]:
    """A `Weights` of kernels/linear.c. Those that are not in tiles are packed on the way, one tile at a time."""
    tiled = view.storage.layout == layout_name(binding.lanes)
    if tiled:
        view = view._replace(strides=_tiled_strides(view.shape, view.dtype, binding.lanes))
    return [binding.array(view), format_of(view.dtype), tiled]


class Packer:
    """Lays weights out one after another on huge pages, so that a step reads memory as one stream."""

    def __init__(self, pool: Pool, lanes: int, memory_bytes: int) -> None:
        self._pool, self._lanes, self._memory_bytes = pool, lanes, memory_bytes
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def pack(self, constant: Constant, layout: str) -> Buffer:
        if description := layout.removeprefix(layout_name(self._lanes)).removeprefix(" of "):
            data, shape, steps, dtype = _matrices(constant, description)
        else:
            dtype, shape = constant.dtype, (math.prod(constant.shape[:-2]), *constant.shape[-2:])
            data, steps = constant.bytes(), dense_strides(shape, dtype)
        strides = _tiled_strides(shape, dtype, self._lanes)
        buffer = self._allocate(max(shape[0] * strides[0], 1))
        source = raw_array(data.ctypes.data, dtype, shape, steps)
        target = raw_array(buffer.host_address, dtype, shape, strides)
        arguments: list[Field] = [source, format_of(dtype), False, target, format_of(dtype), True]
        tiles, tile_bytes = shape[0] * ceil_div(shape[1], self._lanes), max(strides[1] * self._lanes, 1)
        at_once = ceil_div(SLICE_BYTES, tile_bytes)
        for first in range(0, tiles, at_once):
            count = min(at_once, tiles - first)
            step = Step(tuned("linear.c", "pack"), arguments, [first], count, count * tile_bytes // 4)
            Steps(self._pool, [[step]], data).launch()
            for pages in _file_mapping(data) if tiles > at_once else ():
                system.drop_pages(pages)
        return buffer

    def _allocate(self, nbytes: int) -> Buffer:
        size = round_up(nbytes, 256)
        if size <= self._free.size:
            memory, self._free = self._free[:nbytes], self._free[size:]
        elif size > SLAB_BYTES // 16:
            memory = self._map(nbytes)
        else:
            self._free = self._map(SLAB_BYTES)
            return self._allocate(nbytes)
        return Buffer(nbytes, memory)

    def _map(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes > self._memory_bytes:
            raise OutOfMemory(f"cpu cannot allocate {nbytes:,} bytes: it has {self._memory_bytes:,}")
        try:
            pages = system.private_pages(nbytes + HUGE_PAGE)
        except OSError as error:
            raise OutOfMemory(f"cpu cannot allocate {nbytes:,} bytes: {error.strerror}") from None
        memory = np.frombuffer(pages, np.uint8)
        start = -memory.ctypes.data % HUGE_PAGE
        # Only whole huge pages, so that no memory is taken beyond the end.
        system.prefer_huge_pages(pages, start, nbytes // HUGE_PAGE * HUGE_PAGE)
        return memory[start : start + nbytes]


def _file_mapping(data: object) -> Iterator[mmap.mmap]:
    """The read-only mapping that an array lies in, if any. Its pages can be dropped, and come back when read."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    if isinstance(data, mmap.mmap) and memoryview(data).readonly:
        yield data

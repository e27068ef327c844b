"""Weights in the layout of kernels/tiles.h."""

import contextlib
import math
import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from crosstie import OutOfMemory
from crosstie.backends import Buffer, Constant, Shape, View, dense_strides
from crosstie.backends.cpu.compiler import Symbol, tuned
from crosstie.backends.cpu.pool import Pool, Steps
from crosstie.backends.cpu.steps import Binding, Field, Step, address_of, pieces, raw_array, round_up
from crosstie.backends.dtypes import DType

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

    def pack(self, constant: Constant) -> Buffer:
        dtype, shape = constant.dtype, (math.prod(constant.shape[:-2]), *constant.shape[-2:])
        strides = _tiled_strides(shape, dtype, self._lanes)
        buffer, data = self._allocate(max(shape[0] * strides[0], 1)), constant.bytes()
        source = raw_array(data.ctypes.data, dtype, shape, dense_strides(shape, dtype))
        target = raw_array(address_of(buffer), dtype, shape, strides)
        arguments: list[Field] = [source, format_of(dtype), False, target, format_of(dtype), True]
        tiles, tile_bytes = shape[0] * pieces(shape[1], self._lanes), max(strides[1] * self._lanes, 1)
        at_once = pieces(SLICE_BYTES, tile_bytes)
        for first in range(0, tiles, at_once):
            count = min(at_once, tiles - first)
            step = Step(tuned("linear.c", "pack"), arguments, [first], count, count * tile_bytes // 4)
            Steps(self._pool, [[step]], data).launch()
            for pages in _file_mapping(data) if tiles > at_once else ():
                pages.madvise(mmap.MADV_DONTNEED)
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
            pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise OutOfMemory(f"cpu cannot allocate {nbytes:,} bytes: {error.strerror}") from None
        memory = np.frombuffer(pages, np.uint8)
        start = -memory.ctypes.data % HUGE_PAGE
        # Only whole huge pages, so that no memory is taken beyond the end. A kernel may be built without them.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes // HUGE_PAGE * HUGE_PAGE)
        return memory[start : start + nbytes]


def _file_mapping(data: object) -> Iterator[mmap.mmap]:
    """The read-only mapping that an array lies in, if any. Its pages can be dropped, and come back when read."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    if isinstance(data, mmap.mmap) and memoryview(data).readonly:
        yield data

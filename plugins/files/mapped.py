"""A weights file whose parts are mapped one at a time, so that each leaves memory when its reader drops it."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie.core.graph import Constant, dense_nbytes
from crosstie.plugins.files.errors import ModelFileError

_LFS_POINTER = b"version https://git-lfs"


class MappedFile:
    """It stays open, so a model survives its file being moved or replaced, though not its being written to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise ModelFileError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
        try:
            file = path.open("rb", buffering=0)
        except OSError as error:
            raise ModelFileError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        self.size, self._written = self._stamp()
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelFileError(f"{path} is only a Git LFS pointer; fetch the file itself with `git lfs pull`")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def map(self, offset: int, nbytes: int) -> memoryview:
        if self._stamp() != (self.size, self._written):
            raise ModelFileError(f"{self.path} has been written to since it was opened; load the model again")
        if not nbytes:
            return memoryview(b"")
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(self._descriptor, lead + nbytes, offset=offset - lead, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise ModelFileError(f"cannot map {nbytes:,} bytes of {self.path}: {error}") from None
        return memoryview(pages)[lead:]

    def tensor(self, name: str, shape: tuple[int, ...], dtype: ct.DType, offset: int) -> Constant:
        nbytes = dense_nbytes(shape, dtype)
        if offset + nbytes > self.size:
            raise ModelFileError(
                f"{self.path} is truncated: tensor {name} ends at byte {offset + nbytes:,}, "
                f"but the file has {self.size:,}; download it again"
            )
        stored_shape = (*shape[:-1], shape[-1] // dtype.block * dtype.itemsize) if dtype.quantised else shape

        def load() -> NDArray[np.generic]:
            return np.frombuffer(self.map(offset, nbytes), dtype.stored_as).reshape(stored_shape)

        return Constant(shape, dtype, load)

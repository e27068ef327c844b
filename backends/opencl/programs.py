"""Compiles kernels, several to a program, and keeps the programs' binaries on disk."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import pyopencl as cl
from pyopencl._cl import _Program

from crosstie import DeviceError
from crosstie.backends import cache
from crosstie.backends.generator import Generator, Kernel

_MOST_COMPILERS = 8
MAX_KEPT = 512
"""Kernels whose programs are kept though no executable uses them."""


class Programs:
    """The cache holds each binary under its digest, and under each kernel the digest of a binary that has it."""

    def __init__(self, context: cl.Context, generator: Generator, options: Sequence[str]) -> None:
        self._context, self._generator, self._options = context, generator, " ".join(options).encode()
        info = generator.device.info
        self._identity = "\n".join(["1", info.description, info.driver, info.compiler, *options, generator.prelude])
        self._of_kernel = cache.Recent[Kernel, _Program](MAX_KEPT)
        self._of_digest = cache.Recent[bytes, _Program](MAX_KEPT)

    def load(self, kernels: Iterable[Kernel]) -> dict[Kernel, _Program]:
        """The program that holds each kernel."""
        wanted = {kernel: self._of_kernel.get(kernel) or self._stored(kernel) for kernel in dict.fromkeys(kernels)}
        found = {kernel: program for kernel, program in wanted.items() if program}
        missing = [kernel for kernel in wanted if kernel not in found]
        # Drivers that run on the processor compile one program at a time, and are slow to start on each.
        most = 1 if self._generator.device.info.software else min(os.cpu_count() or 1, _MOST_COMPILERS)
        batches = [missing[first::most] for first in range(min(most, len(missing)))]
        if batches:
            with (
                warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
                ThreadPoolExecutor(most) as pool,
            ):
                for batch, program in zip(batches, pool.map(self._compile, batches), strict=True):
                    found |= {kernel: self._of_kernel.put(kernel, program) for kernel in batch}
        return found

    def _stored(self, kernel: Kernel) -> _Program | None:
        digest = cache.lookup("opencl", self._identity + kernel.name) or b""
        program = self._of_digest.get(digest)
        if program is None and (binary := cache.lookup("opencl", digest.hex())):
            # A binary that the driver no longer takes is compiled again.
            with contextlib.suppress(cl.Error), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                loaded = _Program(self._context, self._context.devices, [binary])
                loaded._build(self._options)
                program = self._of_digest.put(digest, loaded)
        return None if program is None else self._of_kernel.put(kernel, program)

    def _compile(self, kernels: Sequence[Kernel]) -> _Program:
        # The bare program class: pyopencl's wrapper would keep a second cache, outside ours.
        program = _Program(self._context, self._generator.unit(kernels))
        try:
            program._build(self._options)
        except cl.Error as error:
            log = program.get_build_info(self._context.devices[0], cl.program_build_info.LOG)
            raise DeviceError(f"{self._generator.device} could not compile a kernel: {error}\n{log!s:.4000}") from None
        (binary,) = cast(list[bytes], program.get_info(cl.program_info.BINARIES))
        digest = hashlib.sha256(binary).digest()
        cache.store("opencl", digest.hex(), binary)
        for kernel in kernels:
            cache.store("opencl", self._identity + kernel.name, digest)
        return program

"""NVRTC, with its binaries cached on disk."""

import functools
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from crosstie import DeviceError
from crosstie.backends import cache, progress

KERNELS = Path(__file__).parent / "kernels"
# Only an explicit fma is one, so that the same formula gives the same bits in every kernel.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings", "--device-as-default-execution-space")


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise DeviceError(f"NVRTC failed with {answer[0].name}")
    return answer[-1]


@functools.cache
def version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"NVRTC {major}.{minor}"


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))}


@functools.cache
def _headers_digest() -> str:
    return hashlib.sha256(repr(_headers()).encode()).hexdigest()


def build(source: str, architecture: str) -> bytes:
    """The cubin of a source, which may include any file of `kernels/`."""
    headers = _headers()
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", len(headers), [*headers.values()], [*headers])
    )
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(
                f"{version()} cannot build a kernel for {architecture}: {log[:-1].decode(errors='replace')}"
            )
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubins(sources: Iterable[str], architecture: str) -> dict[str, bytes]:
    """Each source's cubin. Those that the cache lacks are built in parallel."""
    keys = {source: repr((version(), _OPTIONS, architecture, _headers_digest())) + source for source in sources}
    found = {source: cubin for source, key in keys.items() if (cubin := cache.lookup("cuda", key))}
    missing = [source for source in keys if source not in found]
    if missing:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            with progress("Compiling CUDA kernels", len(missing)) as advance:
                for source, cubin in zip(missing, pool.map(lambda s: build(s, architecture), missing), strict=True):
                    cache.store("cuda", keys[source], cubin)
                    found[source] = cubin
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
    return found

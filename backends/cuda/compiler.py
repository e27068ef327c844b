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


def against_driver(driver: int, capability: int) -> str:
    """Why a driver of this version, such as 12020 for CUDA 12.2, cannot run what is built here. Empty if it can."""
    _, major, _ = nvrtc.nvrtcVersion()
    found = f"the NVIDIA driver has CUDA {driver // 1000}.{driver % 1000 // 10}"
    # From capability 9.0 on, launches overlap inside a graph.
    needed, release = (12030, 545) if capability >= 90 else (12000, 525)
    if driver < needed:
        return f"{found}, which is too old for this GPU; install release {release} or later"
    if driver // 1000 < major:
        return (
            f"{found}, which cannot load what {version()} builds; install a newer driver, "
            f"or conda-forge's pycuda, cuda-bindings={driver // 1000} and cuda-nvrtc={driver // 1000}"
        )
    return ""


def _known(architecture: str) -> str:
    """For a GPU that is newer than NVRTC, the newest PTX that NVRTC can write. The driver compiles that further."""
    known, wanted = _checked(nvrtc.nvrtcGetSupportedArchs()), int(architecture.removeprefix("sm_").rstrip("a"))
    return architecture if wanted in known else f"compute_{max(each for each in known if each < wanted)}"


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))}


@functools.cache
def _headers_digest() -> str:
    return hashlib.sha256(repr(_headers()).encode()).hexdigest()


def build(source: str, architecture: str) -> bytes:
    """The cubin, or failing that the PTX, of a source, which may include any file of `kernels/`."""
    headers, architecture = _headers(), _known(architecture)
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
        kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
        built = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, built))
        return bytes(built)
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

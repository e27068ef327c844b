"""OpenCL devices: finding them, and what each declares."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pyopencl as cl

from crosstie import DeviceUnavailable
from crosstie.backends import (
    Buffer,
    Bytes,
    Capabilities,
    Constant,
    Device,
    DeviceInfo,
    Event,
    Executable,
    Node,
    Partition,
    Refusal,
    Region,
    system,
)
from crosstie.backends.generator import FOLDER, Generator, OpenCL, Target
from crosstie.backends.opencl.executable import Commands
from crosstie.backends.opencl.programs import Programs
from crosstie.backends.opencl.queue import Queue

_FEWEST_THREADS = 32
_AMD = 0x1002


def _version(text: str) -> tuple[int, ...]:
    """Of "OpenCL 3.0 ..." or "OpenCL C 1.2 ..."."""
    return tuple(map(int, text.removeprefix("OpenCL ").removeprefix("C ").split()[0].split(".")[:2]))


def _usable(device: cl.Device) -> bool:
    return bool(
        device.available
        and device.compiler_available
        and device.endian_little
        and device.max_work_group_size >= _FEWEST_THREADS
        and _version(device.opencl_c_version) >= (1, 2)
    )


def _has_dot(device: cl.Device) -> bool:
    return "cl_khr_integer_dot_product" in device.extensions.split() and _version(device.version) >= (3, 0)


def _target(device: cl.Device) -> Target:
    extensions, software = device.extensions.split(), bool(device.type & cl.device_type.CPU)
    ptx = "cl_nv_device_attribute_query" in extensions and device.compute_capability_major_nv >= 8
    shuffles = "cl_intel_subgroups" in extensions or "cl_khr_subgroup_shuffle" in extensions
    threads = _FEWEST_THREADS if software else min(1 << device.max_work_group_size.bit_length() - 1, 256)
    return Target(
        OpenCL(ptx=ptx, float64="cl_khr_fp64" in extensions, hide_constants="Mesa" in device.platform.vendor),
        threads=threads,
        thread_limit=device.max_work_group_size,
        large_group=1024 if ptx else 0,
        # The size of a subgroup is settled when a kernel is compiled, and the collectives ask for it there.
        subgroup=32 if ptx else 1 if shuffles else 0,
        shared_bytes=min(device.local_mem_size - 64, 48 << 10),
        units=device.max_compute_units,
        integer_dot=ptx or _has_dot(device),
        software=software,
        max_span=device.max_mem_alloc_size,
    )


def _options(device: cl.Device, target: Target) -> list[str]:
    options = ["-w"]
    major = _version(device.version)[0]
    standard_shuffles = target.subgroup == 1 and "cl_intel_subgroups" not in device.extensions.split()
    if (standard_shuffles and major > 1) or (_has_dot(device) and target.subgroup != 32):
        # The language has no versions 2.1 and 2.2.
        options.append(f"-cl-std=CL{major}.0")
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    return options


class OpenCLDevice(Device):
    """Its context is made on first use, so that listing devices stays quick."""

    survives_fork = False

    def __init__(self, index: int, handle: cl.Device, target: Target | None = None) -> None:
        target = target or _target(handle)
        info = DeviceInfo(
            handle.name.strip(),
            handle.global_mem_size,
            driver=f"{handle.platform.name.strip()} {handle.driver_version.strip()}",
            compiler=handle.opencl_c_version.strip(),
            software=bool(handle.type & cl.device_type.CPU),
            sources=(Path(__file__).parent, FOLDER),
        )
        super().__init__("opencl", index, info)
        self.handle, self.generator = handle, Generator(self, target, driver_copies=True)
        self.rules = self.generator.rules
        # AMD's integrated GPUs have memory set aside, which the host does not count as its own.
        self.shares_host_memory = info.software or (bool(handle.host_unified_memory) and handle.vendor_id != _AMD)
        self.capabilities = Capabilities(
            strided_copy=True,
            async_host_copy=True,
            events=True,
            pinned_memory=True,
            batch_invariance=True,
            live_context=True,
            max_allocation=handle.max_mem_alloc_size,
            narrow_attention=target.dialect.tensor_cores,
        ).with_types(target.dialect.dtypes)

    @cached_property
    def queue(self) -> Queue:
        try:
            return Queue(self.name, self.handle)
        except cl.Error as error:
            raise DeviceUnavailable(f"{self.name} could not be opened: {error}") from None

    @cached_property
    def _programs(self) -> Programs:
        return Programs(self.queue.context, self.generator, _options(self.handle, self.generator.target))

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        return self.generator.kernels(node)

    def layout(self, node: Node, index: int) -> str:
        return self.generator.layout(node, index)

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        return self.generator.prepare(constant, layout)

    def compile(self, partition: Partition) -> Executable:
        with self.queue.guard():
            return Commands(self.queue, self.generator, self._programs, partition)

    def allocate(self, nbytes: int) -> Buffer:
        return self.queue.allocate(nbytes)

    def pinned(self, nbytes: int) -> Bytes:
        return self.queue.pinned(nbytes)

    def free_memory(self) -> int:
        self.queue.check()
        return self.queue.free_bytes()

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        self.queue.upload(source, target, blocking)

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        self.queue.download(source, target, blocking)

    def copy(self, source: Region, target: Region) -> None:
        self.queue.copy(source, target)

    def record(self) -> Event:
        return self.queue.record()

    def wait(self, event: Event) -> None:
        """Its only peer is itself, and its queue is in order."""
        self.queue.check()

    def synchronize(self) -> None:
        self.queue.finish()


def open_devices() -> list[OpenCLDevice]:
    """Every usable device of every platform, hardware first."""
    # PoCL would compile each kernel twice: for the binary that is cached, and again for the shape of its launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    handles: list[cl.Device] = []
    faults: list[str] = []
    remedy = "install your GPU's OpenCL driver, or one for the processor: " + system.how_to_install("opencl", "PoCL")
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise DeviceUnavailable(f"no OpenCL driver is registered; {remedy}") from None
    for platform in platforms:
        try:
            handles += filter(_usable, platform.get_devices())
        except cl.Error as error:
            faults.append(f" ({platform.name}: {error})")
    if not handles:
        raise DeviceUnavailable(f"no device has OpenCL C 1.2 and a compiler{''.join(faults)}; {remedy}")
    handles.sort(key=lambda handle: bool(handle.type & cl.device_type.CPU))
    return [OpenCLDevice(index, handle) for index, handle in enumerate(handles)]

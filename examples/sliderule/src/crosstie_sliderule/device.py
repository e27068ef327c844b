"""The device: its memory, its copies, and what it tells the kernel generator."""

import os
from collections.abc import Sequence

import crosstie as ct
import pyopencl as cl
from crosstie.backends import (
    Buffer,
    Bytes,
    Capabilities,
    Constant,
    Device,
    DeviceInfo,
    Executable,
    Node,
    Partition,
    Refusal,
    Region,
)
from crosstie.backends.generator import Generator, OpenCL, Target

from crosstie_sliderule.launching import Compiler, Launches, Memory
from crosstie_sliderule.products import BLOCKS


def _target(hardware: cl.Device) -> Target:
    """The language and the limits that kernels are written for. For another language, subclass `Dialect`."""
    software = bool(hardware.type & cl.device_type.CPU)
    return Target(
        OpenCL(float64="cl_khr_fp64" in hardware.extensions.split()),
        threads=32 if software else min(1 << hardware.max_work_group_size.bit_length() - 1, 256),
        thread_limit=hardware.max_work_group_size,
        shared_bytes=min(hardware.local_mem_size - 64, 48 << 10),
        units=hardware.max_compute_units,
        software=software,
        max_span=hardware.max_mem_alloc_size,
    )


class SlideruleDevice(Device):
    survives_fork = False

    def __init__(self, index: int) -> None:
        # PoCL, a driver for the processor, would otherwise compile each kernel twice.
        os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
        try:
            hardware = [each for platform in cl.get_platforms() for each in platform.get_devices()][index]
        except (cl.Error, IndexError):
            raise ct.DeviceUnavailable("no OpenCL device was found; install your GPU's driver, or PoCL") from None
        target = _target(hardware)
        info = DeviceInfo(hardware.name, hardware.global_mem_size, hardware.driver_version, software=target.software)
        super().__init__("sliderule", index, info)
        self.queue = cl.CommandQueue(cl.Context([hardware]))
        self.generator = Generator(self, target, variants=[BLOCKS])
        self.compiler = Compiler(self.queue.context, self.generator)
        self.rules = self.generator.rules
        declared = Capabilities(strided_copy=True, live_context=True, max_allocation=hardware.max_mem_alloc_size)
        self.capabilities = declared.with_types(target.dialect.dtypes)

    def allocate(self, nbytes: int) -> Buffer:
        try:
            return Memory(nbytes, cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(nbytes, 1)))
        except cl.Error as error:
            raise ct.OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: {error}") from None

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        if target.nbytes:
            cl.enqueue_copy(self.queue, target.buffer.handle, source, dst_offset=target.offset)

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        if source.nbytes:
            cl.enqueue_copy(self.queue, target, source.buffer.handle, src_offset=source.offset)

    def copy(self, source: Region, target: Region) -> None:
        if source.nbytes:
            places = {"src_offset": source.offset, "dst_offset": target.offset, "byte_count": source.nbytes}
            cl.enqueue_copy(self.queue, target.buffer.handle, source.buffer.handle, **places)

    def synchronize(self) -> None:
        self.queue.finish()

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        return self.generator.kernels(node)

    def layout(self, node: Node, index: int) -> str:
        return self.generator.layout(node, index)

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        return self.generator.prepare(constant, layout)

    def compile(self, partition: Partition) -> Executable:
        return Launches(self.queue, self.compiler, partition)

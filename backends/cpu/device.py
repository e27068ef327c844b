"""The device: tuned kernels where there are some, and the generator's for the rest."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from crosstie import DeviceUnavailable
from crosstie.backends import (
    PLAIN,
    Buffer,
    Capabilities,
    Constant,
    Device,
    DeviceInfo,
    Executable,
    HostMemory,
    Node,
    Partition,
    Refusal,
    generator,
    host_memory_bytes,
    system,
)
from crosstie.backends.cpu import attention, blocked, linear, recurrent, rows, sorting, tiles
from crosstie.backends.cpu.compiler import Compiler, Symbol
from crosstie.backends.cpu.pool import Pool, Steps
from crosstie.backends.cpu.processor import Processor, thread_count
from crosstie.backends.cpu.steps import Binding, Field, Step, Within
from crosstie.backends.ops import Contract, Matmul

VARIANTS = (
    *blocked.VARIANTS,
    *linear.VARIANTS,
    *attention.VARIANTS,
    *rows.VARIANTS,
    *recurrent.VARIANTS,
    *sorting.VARIANTS,
)


class CpuDevice(HostMemory, Device):
    """`threads` and `instructions` default to CROSSTIE_THREADS and CROSSTIE_INSTRUCTIONS, then to all that there is."""

    capabilities = Capabilities(
        strided_copy=True, replay=True, batch_invariance=True, live_context=True, alignment=64
    ).with_types(generator.C().dtypes)

    def __init__(self, index: int = 0, *, threads: int | None = None, instructions: str | None = None) -> None:
        if system.SYSTEM not in system.LIBRARY_FLAGS or sys.maxsize < 2**32 or sys.byteorder != "little":
            raise DeviceUnavailable("it needs 64-bit, little-endian Linux, Windows or macOS")
        processor = Processor.detect()
        self.instructions = processor.instructions(instructions or os.environ.get("CROSSTIE_INSTRUCTIONS", ""))
        self.threads = threads or thread_count()
        compiler = Compiler(self.instructions, self.threads)
        sources = (Path(__file__).parent, Path(generator.__file__).parent)
        info = DeviceInfo(processor.name, host_memory_bytes(), self.instructions.name, compiler.version, False, sources)
        super().__init__("cpu", index, info)
        self._pool = Pool(self.threads, compiler, self.allocate)
        self._packer = tiles.Packer(self._pool, self.instructions.lanes, info.memory_bytes)
        self._generator = generator.Generator(self, generator.Target(generator.C()), planes=False)

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        if rows.is_faster_unfused(node):
            return Refusal("its own kernel for this norm is faster than a fused one")
        basic = not generator.refuse_optional_types(node)
        tuned = (each for each in VARIANTS if isinstance(node.op, each.op) and (basic or each.every_type))
        own, generated = [each.name for each in tuned if each.accepts(node)], self._generator.kernels(node)
        if isinstance(generated, Refusal):
            return own or generated
        return [*generated, *own] if blocked.is_thin(node) else [*own, *generated]

    def layout(self, node: Node, index: int) -> str:
        lanes = self.instructions.lanes
        if node.kernel == "blocked" and isinstance(node.op, Matmul | Contract):
            return blocked.layout(node, index, lanes)
        tiled = linear.reads_tiles(node, index) and tiles.packs_tightly(node.inputs[index], lanes)
        return tiles.layout_name(lanes) if tiled else PLAIN

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        if layout.startswith(tiles.layout_name(self.instructions.lanes)):
            return self._packer.pack(constant, layout)
        return super().prepare(constant, layout)

    def compile(self, partition: Partition) -> Executable:
        instructions = self.instructions
        binding = Binding(
            partition, instructions.lanes, instructions.tile_vectors, self.threads, self._generator.prelude
        )
        scratch: list[Buffer] = []
        steps = [self._steps(node, binding, scratch) for node in partition.nodes]
        return Steps(self._pool, steps, scratch, partition.regions)

    def _steps(self, node: Node, binding: Binding, scratch: list[Buffer]) -> Sequence[Step]:
        for variant in VARIANTS:
            if variant.name == node.kernel and isinstance(node.op, variant.op):
                return variant.steps(node, binding)
        steps = []
        for launch in self._generator.launches(node):
            arguments: list[Field] = []
            for _, view, _ in launch.arguments:
                if view.storage is generator.SCRATCH:
                    scratch.append(self._generator.scratch_for(launch.scratch_bytes))
                    arguments.append(scratch[-1].host_address + view.offset)
                else:
                    arguments.append(Within(view.storage, view.offset))
            kernel = Symbol(launch.kernel.name, binding.prelude, launch.kernel.source)
            cost = sum(view.size for view in node.views)
            steps.append(Step(kernel, arguments, launch.parameters, launch.groups, cost))
        return steps

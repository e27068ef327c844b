"""The device contract, on Vulkan."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from crosstie import OutOfMemory
from crosstie.backends import (
    PLAIN,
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
    cache,
)
from crosstie.backends.dtypes import bf16, f16
from crosstie.backends.generator import (
    BACKWARD_REACH,
    SCRATCH,
    Generator,
    Glsl,
    Homes,
    Kernel,
    Launch,
    MatrixUnit,
    Target,
    Variant,
    matrix_variants,
    pitched,
)
from crosstie.backends.generator import FOLDER as GENERATOR_FOLDER
from crosstie.backends.ops import ExpertLinear, Linear
from crosstie.backends.vulkan import loops, matrices, matrix_linear, validation
from crosstie.backends.vulkan.adapter import Adapter
from crosstie.backends.vulkan.executable import Dispatch, Recording, RegionCopy, Step, Touch
from crosstie.backends.vulkan.glslang import Glslang
from crosstie.backends.vulkan.memory import ALIGNMENT, Place, Pool
from crosstie.backends.vulkan.pipelines import MAX_KEPT, Pipelines, Program
from crosstie.backends.vulkan.queue import Point, Queue
from crosstie.backends.vulkan.transfers import Transfers
from crosstie.backends.vulkan.watchdog import within_watchdog

_BLOCK_BYTES = 64 << 20
_MAX_SPAN = 2**31 - 1
"""Drivers may compute the offset of an element in 32 bits."""
_NVIDIA = 0x10DE
_ASSUMED_UNITS = 128
"""Vulkan does not tell how many multiprocessors a GPU has."""


def _matrix_variants(unit: MatrixUnit, bfloats: bool) -> list[Variant]:
    unit = unit._replace(dtypes=(f16, bf16)) if bfloats else unit
    kernels = [
        (Linear, matrix_linear.refuse, matrix_linear.build),
        (ExpertLinear, matrix_linear.refuse_experts, matrix_linear.build_experts),
    ]
    return [
        Variant("matrix", op, partial(refuse, unit), partial(build, unit), planes=True) for op, refuse, build in kernels
    ] + matrix_variants(unit)


class VulkanDevice(Device):
    """The driver's device is opened on first use, so that listing devices costs little."""

    survives_fork = False

    def __init__(self, index: int, adapter: Adapter, compiler: Glslang) -> None:
        self.adapter, self.compiler = adapter, compiler
        features = set(adapter.features)
        if "cooperative_matrix" in features and not compiler.knows(matrices.EXTENSION):
            features.remove("cooperative_matrix")
        if "bfloat16" in features and not (
            "cooperative_matrix" in features and compiler.knows(matrices.BFLOAT_EXTENSION)
        ):
            features.remove("bfloat16")
        self.features = frozenset(features)
        """The optional features that kernels use."""
        info = DeviceInfo(
            adapter.name,
            sum(adapter.heaps[heap] for heap in adapter.usable_heaps),
            driver=adapter.driver,
            compiler=f"glslang {compiler.version} ({', '.join(sorted(features)) or 'no optional features'})",
            software=adapter.software,
            sources=(Path(__file__).parent, GENERATOR_FOLDER),
        )
        super().__init__("vulkan", index, info)
        self.shares_host_memory = adapter.shares_host_memory
        self._dialect = Glsl(
            "storage8" in features,
            "storage16" in features,
            adapter.push_bytes,
            "int64" in features,
            "float64" in features,
            rounds_halves=adapter.driver.startswith("NVIDIA"),
            hides_widening=adapter.lavapipe,
            groups_hand_over=adapter.driver.startswith("NVIDIA") or adapter.lavapipe,
        )
        unit = adapter.matrix_unit if "cooperative_matrix" in features else None
        self.capabilities = Capabilities(
            strided_copy=True,
            async_host_copy=True,
            events=True,
            pinned_memory=True,
            replay=True,
            batch_invariance=True,
            live_context=True,
            alignment=ALIGNMENT,
            max_allocation=min(adapter.max_allocation, info.memory_bytes) // ALIGNMENT * ALIGNMENT,
            narrow_attention=bool(unit),
        ).with_types(self._dialect.dtypes)
        target = Target(
            self._dialect,
            threads=256 if adapter.max_group_size >= 256 else 128,
            large_group=1024 if adapter.vendor == _NVIDIA else 0,
            subgroup=adapter.subgroup_size,
            shared_bytes=adapter.shared_bytes,
            units=2 if adapter.software else _ASSUMED_UNITS,
            integer_dot="integer_dot" in features,
            software=adapter.software,
            max_span=min(_MAX_SPAN, adapter.max_allocation),
        )
        own = _matrix_variants(unit, "bfloat16" in features) if unit else []
        self._generator = Generator(self, target, variants=own, driver_copies=True)
        self.rules = self._generator.rules
        self._sources = cache.Recent[Kernel, str](MAX_KEPT)

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self.adapter)

    @cached_property
    def _memory(self) -> Pool:
        return Pool(self._queue, _BLOCK_BYTES, mapped=False)

    @cached_property
    def _transfers(self) -> Transfers:
        return Transfers(self._queue)

    @cached_property
    def _pipelines(self) -> Pipelines:
        return Pipelines(self._queue, self.compiler)

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        if any(low < view.offset and high - low > BACKWARD_REACH for view in node.views for low, high in [view.span]):
            return Refusal(f"a reversed view covers more than {BACKWARD_REACH:,} bytes")
        kernels = self._generator.kernels(node)
        return loops.within_limit(node, kernels) if self.adapter.lavapipe else kernels

    def layout(self, node: Node, index: int) -> str:
        return self._generator.layout(node, index)

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        return super().prepare(constant, layout) if layout == PLAIN else self._generator.prepare(constant, layout)

    def compile(self, partition: Partition) -> Executable:
        self._queue.check()
        steps = [self._steps(self._generator.settled(node)) for node in partition.nodes]
        submissions = within_watchdog(partition.nodes, self.adapter.submission_operations)
        return Recording(self._queue, self._pipelines, self._memory, steps, submissions, Homes(partition, Place.of))

    def _steps(self, node: Node) -> Sequence[Step]:
        if node.kernel != "driver":
            return [self._dispatch(launch) for launch in self._generator.launches(node)]
        blocks = pitched(node)
        assert blocks is not None
        return [RegionCopy((Touch.of(node.inputs[0], False), Touch.of(node.outputs[0], True)), *blocks)]

    def _dispatch(self, launch: Launch) -> Dispatch:
        scratch = self._generator.scratch_for(launch.scratch_bytes) if launch.scratch_bytes else None
        touched = tuple(
            Touch.of(view, written, scratch if view.storage is SCRATCH else None)
            for _, view, written in launch.arguments
        )
        pushed, constants = self._dialect.pack([0] * len(touched), launch.groups, launch.parameters)
        if (source := self._sources.get(launch.kernel)) is None:
            source = matrices.with_matrices(self._generator.unit([launch.kernel]), self.adapter.matrix_unit)
            if self.adapter.lavapipe:
                # It takes a subgroup's barrier for the group's, though its subgroups run in step and need none.
                source = loops.guarded(source).replace("subgroupBarrier", "subgroupMemoryBarrierShared")
            source = (
                validation.watched(source, [each.written for each in touched]) if self.adapter.validated else source
            )
            self._sources.put(launch.kernel, source)
        program = Program(source, constants, launch.kernel.threads)
        return Dispatch(program, pushed[8 * len(touched) :], launch.grid, touched)

    def allocate(self, nbytes: int) -> Buffer:
        with self._allocating(nbytes):
            return self._memory.allocate(nbytes)

    def pinned(self, nbytes: int) -> Bytes:
        with self._allocating(nbytes):
            return self._transfers.pinned.array(nbytes)

    @contextlib.contextmanager
    def _allocating(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OutOfMemory as error:
            raise OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: {error}") from None

    def free_memory(self) -> int:
        self._queue.check()
        if self._queue.has_garbage:
            self.synchronize()
        memory, unclaimed = self._memory, self.adapter.unclaimed_bytes()
        ours = self.info.memory_bytes - memory.used_bytes
        return ours if unclaimed is None else min(ours, unclaimed + memory.reserved_bytes - memory.used_bytes)

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        self._queue.check()
        self._transfers.upload(source, target, blocking)

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        self._queue.check()
        self._transfers.download(source, target, blocking)

    def copy(self, source: Region, target: Region) -> None:
        self._queue.check()
        self._transfers.copy(Place.of(source), Place.of(target), target.nbytes)

    def record(self) -> Event:
        self._queue.collect()
        return Point(self._queue)

    def synchronize(self) -> None:
        self._queue.wait(self._queue.position)

    def wait(self, event: Event) -> None:
        self._queue.check()
        if not (isinstance(event, Point) and event.queue is self._queue):
            event.synchronize()

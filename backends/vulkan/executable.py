"""A partition as command buffers, recorded once, with a barrier only where two steps touch the same bytes."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import vulkan as vk

from crosstie.backends import Executable, Region
from crosstie.backends.generator import Glsl
from crosstie.backends.vulkan import validation
from crosstie.backends.vulkan.api import Handle, ffi, lib
from crosstie.backends.vulkan.memory import ALIGNMENT, Place, Pool
from crosstie.backends.vulkan.pipelines import Pipelines, Program
from crosstie.backends.vulkan.queue import COMPUTE, TRANSFER, Queue, barrier
from crosstie.backends.vulkan.ranges import Hazards

_RESULTS = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT


@dataclass(frozen=True)
class Dispatch:
    program: Program
    push_constants: bytes
    groups: tuple[int, int, int]
    touched: tuple[Region, ...]
    """The bytes that it may reach through each argument."""
    written: tuple[bool, ...]


class RegionCopy(NamedTuple):
    """Rows of `width` bytes, copied by the driver."""

    source: Region
    target: Region
    rows: int
    width: int
    source_pitch: int
    target_pitch: int

    @property
    def touched(self) -> tuple[Region, ...]:
        return self.source, self.target

    @property
    def written(self) -> tuple[bool, ...]:
        return False, True


Step = Dispatch | RegionCopy


class Recording(Executable):
    """`steps` has the steps of each node, and `submissions` the nodes of each command buffer. Most have only one."""

    def __init__(
        self,
        queue: Queue,
        pipelines: Pipelines,
        memory: Pool,
        steps: Sequence[Sequence[Step]],
        submissions: Sequence[range],
    ) -> None:
        self._queue, self._pipelines, self._steps = queue, pipelines, steps
        every = [step for node in steps for step in node]
        self._built = pipelines.build(step.program for step in every if isinstance(step, Dispatch))
        self._stages = COMPUTE | TRANSFER * any(isinstance(step, RegionCopy) for step in every)
        self._idle_bytes = ALIGNMENT * Glsl.max_arguments
        self._idle = memory.allocate(self._idle_bytes * max(len(every), 1)) if queue.adapter.validated else None
        self.barriers = 0
        self._submissions, self._commands = submissions, []
        for nodes in submissions:
            self._commands.append(queue.record(partial(self._write, nodes=nodes)))
            weakref.finalize(self, queue.free, self._commands[-1]).atexit = False

    def launch(self) -> None:
        for commands in self._commands:
            self._queue.submit(commands)

    def profile(self) -> Sequence[float] | None:
        queue, count = self._queue, len(self._steps) + 1
        if not queue.adapter.timestamp_bits:
            return None
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        clocks, ticks = queue.create("QueryPool", info), ffi.new("uint64_t[]", count)
        timed = [queue.record(partial(self._write, nodes=nodes, clocks=clocks)) for nodes in self._submissions]
        try:
            queue.wait(max(map(queue.submit, timed)))
            queue.call("vkGetQueryPoolResults", queue.device, clocks, 0, count, 8 * count, ticks, 8, _RESULTS)
        finally:
            for commands in timed:
                queue.free(commands)
            queue.release(lambda: queue.destroy("QueryPool", clocks))
        period, tick = 1 << queue.adapter.timestamp_bits, queue.adapter.timestamp_seconds
        return [(ticks[index + 1] - ticks[index]) % period * tick for index in range(count - 1)]

    def _write(self, commands: Handle, nodes: range, clocks: Handle | None = None) -> None:
        hazards, serial = Hazards(), sum(map(len, self._steps[: nodes.start]))
        if clocks and nodes.start == 0:
            lib.vkCmdResetQueryPool(commands, clocks, 0, len(self._steps) + 1)
            lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clocks, 0)
        for index in nodes:
            for step in self._steps[index]:
                spans = [Place.of(region).span(region.nbytes) for region in step.touched]
                writes = [span for span, written in zip(spans, step.written, strict=True) if written]
                if hazards.need_barrier(spans, writes):
                    barrier(commands, self._stages, self._stages)
                    self.barriers += 0 if clocks else 1
                if isinstance(step, Dispatch):
                    self._dispatch(commands, step, serial)
                else:
                    _copy_rows(commands, step)
                serial += 1
            if clocks:
                lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clocks, index + 1)

    def _dispatch(self, commands: Handle, step: Dispatch, serial: int) -> None:
        layout, pushed = self._pipelines.layout, step.push_constants
        lib.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, self._built[step.program].handle)
        lib.vkCmdPushConstants(commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(pushed), pushed)
        if self._idle:
            ranges = [(Place.of(region), region.nbytes) for region in step.touched]
            idle = Place.of(Region(self._idle, serial * self._idle_bytes, 0))
            validation.bind(self._queue, commands, layout, ranges, idle)
        lib.vkCmdDispatch(commands, *step.groups)


def _copy_rows(commands: Handle, step: RegionCopy) -> None:
    source, target = Place.of(step.source), Place.of(step.target)
    first, pitches = (source.offset, target.offset, step.width), (step.source_pitch, step.target_pitch, 0)
    rows = ffi.from_buffer("VkBufferCopy[]", np.outer(np.arange(step.rows, dtype=np.int64), pitches) + first)
    lib.vkCmdCopyBuffer(commands, source.block.handle, target.block.handle, step.rows, rows)

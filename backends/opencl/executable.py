"""A partition as a list of commands whose arguments are already bound."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyopencl as cl

from crosstie.backends.generator import Generator, Launch, pitched
from crosstie.backends.opencl.kernel import BoundKernel
from crosstie.backends.opencl.programs import Programs
from crosstie.backends.opencl.queue import Queue, handle_of
from crosstie.core.device import Executable, Partition
from crosstie.core.graph import Node


class DriverCopy(NamedTuple):
    queue: Queue
    timed: Callable[[cl.CommandQueue], cl.Event]

    def issue(self) -> None:
        self.timed(self.queue.handle)


def _driver_copies(node: Node, partition: Partition) -> list[Callable[[cl.CommandQueue], cl.Event]]:
    """The driver's own copy, or none: within one buffer, drivers refuse unlike pitches and report false overlaps."""
    block = pitched(node)
    assert block is not None
    rows, width, source_pitch, target_pitch = block
    (source, source_at), (target, target_at) = map(partition.locate, node.views)
    if source is target:
        return []
    copy, copies = partial(cl.enqueue_copy, dest=handle_of(target), src=handle_of(source)), []
    # NVIDIA's driver wants a whole pitch for the last row too.
    if rows == 1 or source_at + rows * source_pitch > source.nbytes or target_at + rows * target_pitch > target.nbytes:
        rows -= 1
        last = {"src_offset": source_at + rows * source_pitch, "dst_offset": target_at + rows * target_pitch}
        copies.append(partial(copy, byte_count=width, **last))
    if rows:
        origins = {"src_origin": (source_at, 0), "dst_origin": (target_at, 0)}
        pitches = {"src_pitches": (source_pitch,), "dst_pitches": (target_pitch,)}
        copies.append(partial(copy, region=(width, rows), **origins, **pitches))
    return [*copies]


class Commands(Executable):
    def __init__(self, queue: Queue, generator: Generator, programs: Programs, partition: Partition) -> None:
        self._queue, self._generator, self._programs, self._partition = queue, generator, programs, partition
        work = [self._lower(generator.settled(node)) for node in partition.nodes]
        programs.load(step.kernel for steps in work for step in steps if isinstance(step, Launch))
        self._of_nodes = [[self._bind(step) if isinstance(step, Launch) else step for step in steps] for steps in work]
        self._issues = [command.issue for commands in self._of_nodes for command in commands]

    def _lower(self, node: Node) -> Sequence[Launch | DriverCopy]:
        if node.kernel != "driver":
            return self._generator.launches(node)
        copies = [DriverCopy(self._queue, copy) for copy in _driver_copies(node, self._partition)]
        return copies or self._generator.launches(replace(node, kernel=self._generator.copy_kernels(node)[0]))

    def _bind(self, launch: Launch) -> BoundKernel:
        bounds = self._generator.locate(launch, self._partition)
        return BoundKernel(self._queue, self._programs.holding(launch.kernel), launch, bounds)

    def launch(self) -> None:
        with self._queue.guard():
            for issue in self._issues:
                issue()
            self._queue.handle.flush()

    def profile(self) -> Sequence[float]:
        self._queue.finish()
        with self._queue.guard():
            timed = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = [[command.timed(timed) for command in commands] for commands in self._of_nodes]
            timed.finish()
            return [sum(event.profile.end - event.profile.start for event in each) * 1e-9 for each in events]

"""A partition as a list of commands whose arguments are already bound."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyopencl as cl

from crosstie.backends import FASTEST_COPY, Executable, Node, Partition
from crosstie.backends.generator import Generator, Launch, pitched
from crosstie.backends.opencl.kernel import BoundKernel
from crosstie.backends.opencl.programs import Programs
from crosstie.backends.opencl.queue import Queue, handle_of


class DriverCopy(NamedTuple):
    queue: Queue
    timed: Callable[[cl.CommandQueue], cl.Event]

    def issue(self) -> None:
        self.timed(self.queue.handle)


def _driver_copies(node: Node, partition: Partition) -> list[Callable[[cl.CommandQueue], cl.Event]]:
    block = pitched(node)
    assert block is not None
    rows, width, source_pitch, target_pitch = block
    (source, source_at), (target, target_at) = map(partition.locate, node.views)
    copy = partial(cl.enqueue_copy, dest=handle_of(target), src=handle_of(source))
    # NVIDIA's driver wants a whole pitch for the last row too.
    fits = source_at + rows * source_pitch <= source.nbytes and target_at + rows * target_pitch <= target.nbytes
    # Within one buffer, drivers refuse a rectangle with unlike pitches, and report false overlaps.
    together = 0 if source is target or rows == 1 else rows if fits else rows - 1
    copies = [
        partial(
            copy, byte_count=width, src_offset=source_at + row * source_pitch, dst_offset=target_at + row * target_pitch
        )
        for row in range(together, rows)
    ]
    if together:
        origins = {"src_origin": (source_at, 0), "dst_origin": (target_at, 0)}
        pitches = {"src_pitches": (source_pitch,), "dst_pitches": (target_pitch,)}
        copies.append(partial(copy, region=(width, together), **origins, **pitches))
    return [*copies]


class Commands(Executable):
    def __init__(self, queue: Queue, generator: Generator, programs: Programs, partition: Partition) -> None:
        self._queue, self._generator, self._partition = queue, generator, partition
        work = [self._lower(node) for node in partition.nodes]
        self._programs = programs.load(step.kernel for steps in work for step in steps if isinstance(step, Launch))
        self._of_nodes = [[self._bind(step) if isinstance(step, Launch) else step for step in steps] for steps in work]
        self._issues = [command.issue for commands in self._of_nodes for command in commands]

    def _lower(self, node: Node) -> Sequence[Launch | DriverCopy]:
        if node.kernel == FASTEST_COPY and len({self._partition.locate(view)[0] for view in node.views}) == 1:
            # The driver would go row by row, which is not how it was timed.
            node = replace(node, kernel=self._generator.copy_kernels(node)[0])
        node = self._generator.settled(node)
        if node.kernel != "driver":
            return self._generator.launches(node)
        return [DriverCopy(self._queue, copy) for copy in _driver_copies(node, self._partition)]

    def _bind(self, launch: Launch) -> BoundKernel:
        bounds = self._generator.locate(launch, self._partition)
        return BoundKernel(self._queue, self._programs[launch.kernel], launch, bounds)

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

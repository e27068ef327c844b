"""A partition as a list of commands whose arguments are already bound."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import pyopencl as cl

from crosstie.backends.generator import Generator, Launch, pitched
from crosstie.backends.opencl.programs import Programs
from crosstie.backends.opencl.queue import Queue, handle_of
from crosstie.core.device import Buffer, Executable, Partition
from crosstie.core.graph import Node

Command = Callable[[cl.CommandQueue], cl.Event]


def _rectangle(node: Node, partition: Partition) -> Command | None:
    """The driver's own copy. Within one buffer, OpenCL allows it only between equal pitches."""
    block = pitched(node)
    assert block is not None
    (source, source_at), (target, target_at) = map(partition.locate, node.views)
    if source is target and block.source_pitch != block.target_pitch:
        return None
    return partial(
        cl.enqueue_copy,
        dest=handle_of(target),
        src=handle_of(source),
        src_origin=divmod(source_at, block.source_pitch)[::-1],
        dst_origin=divmod(target_at, block.target_pitch)[::-1],
        region=(block.width, block.rows),
        src_pitches=(block.source_pitch,),
        dst_pitches=(block.target_pitch,),
    )


class Commands(Executable):
    def __init__(self, queue: Queue, generator: Generator, programs: Programs, partition: Partition) -> None:
        self._queue, self._generator, self._programs, self._partition = queue, generator, programs, partition
        self._scratch: set[Buffer] = set()
        work = [self._lower(generator.settled(node)) for node in partition.nodes]
        programs.load(step.kernel for steps in work for step in steps if isinstance(step, Launch))
        self._of_nodes = [[self._bind(step) if isinstance(step, Launch) else step for step in steps] for steps in work]
        self._commands = [command for commands in self._of_nodes for command in commands]

    def _lower(self, node: Node) -> Sequence[Launch | Command]:
        if node.kernel != "driver":
            return self._generator.launches(node)
        command = _rectangle(node, self._partition)
        return [command] if command else self._generator.launches(replace(node, kernel="generic"))

    def _bind(self, launch: Launch) -> Command:
        kernel, bounds = self._programs.instance(launch.kernel), self._generator.locate(launch, self._partition)
        self._scratch.update(bound.buffer for bound in bounds)
        values = [value for bound in bounds for value in (handle_of(bound.buffer), struct.pack("q", bound.offset))]
        values += [struct.pack("q" if launch.kernel.wide else "i", parameter) for parameter in launch.parameters]
        for index, value in enumerate(values):
            kernel.set_arg(index, value)
        everything, group = (launch.groups * launch.kernel.threads,), (launch.kernel.threads,)
        return lambda queue: cl.enqueue_nd_range_kernel(queue, kernel, everything, group)

    def launch(self) -> None:
        queue = self._queue.handle
        with self._queue.guard():
            for command in self._commands:
                command(queue)
            queue.flush()

    def profile(self) -> Sequence[float]:
        self._queue.finish()
        with self._queue.guard():
            timed = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = [[command(timed) for command in commands] for commands in self._of_nodes]
            timed.finish()
            return [sum(event.profile.end - event.profile.start for event in each) * 1e-9 for each in events]

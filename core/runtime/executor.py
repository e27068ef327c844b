"""Runs a plan: binds it to memory, compiles its splits once, and replays them."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.contract.capabilities import REBIND
from crosstie.core.contract.device import Buffer, Device, Executable, Partition, Region
from crosstie.core.graph import Bytes, Storage
from crosstie.core.graph.dtypes import from_stored
from crosstie.core.planning.loops import PlannedLoop
from crosstie.core.planning.memory import lay_out
from crosstie.core.planning.plan import Plan
from crosstie.core.planning.steps import Split, StreamIn
from crosstie.core.runtime.frames import Frame, Outcome
from crosstie.core.runtime.pools import making_room, pool_of
from crosstie.core.runtime.queues import Writes, call_device, holding, queue_of, spoil
from crosstie.core.runtime.residency import Allocation, host_copies_of, prepared, region_of

MAX_FRAMES = 4
"""How many steps of one program can be in flight before the host waits for the oldest."""


class Arguments:
    """What one call is given."""

    __slots__ = ("arrays", "inputs", "regions")

    def __init__(self) -> None:
        self.arrays: list[Allocation] = []
        self.regions: list[Region] = []
        """The part of each array that the call may touch."""
        self.inputs: dict[Storage, NDArray[Any]] = {}


class Program:
    """`bound` gives, in order, the storages that stand for array arguments, and where each is for now.

    One that is None gets a slot: memory of the program's own, which each call copies the array into, and back out of if
    it is written. The others stay where they are, unless the program `rebinds`, and then it needs no slots either.
    """

    def __init__(self, plan: Plan, bound: Mapping[Storage, Region | None], taken: Collection[Buffer] = ()) -> None:
        self.plan, self._parameters = plan, list(bound)
        self._note_uses(bound)
        self._pools = {device: pool_of(device) for device in plan.devices}
        self._queues = sorted(map(queue_of, plan.devices), key=lambda queue: queue.serial)
        self._late_queues = [queue_of(device) for device in plan.devices if not device.synchronous]
        self._frames: dict[bool, list[Frame]] = {True: [], False: []}
        self._windows: dict[int, Buffer] = {}
        self._taken = list(taken)
        self._arenas = {device: self._take(device, layout.arenas) for device, layout in plan.memory.items()}
        self._bound = {storage: region for storage, region in bound.items() if region}
        self._make_slots([storage for storage, region in bound.items() if not region])
        pairs = zip(plan.graph.outputs, plan.output_devices, strict=True)
        self._results = [(self._pools[device], view.storage) for view, device in pairs]
        self._made_in = {
            view.storage: self.region(device, view.storage)
            for view, device in zip(plan.graph.outputs, plan.output_devices, strict=True)
            if view.size
        }
        self.executables = self._compile()
        self._movable = holding(self._queues, self._movable_executable)

    @property
    def rebinds(self) -> bool:
        return self._movable is not None

    def _note_uses(self, bound: Collection[Storage]) -> None:
        read, written = self.plan.state_read, self.plan.state_written
        self._captured = [each for each in read | written if isinstance(each, Allocation) and each not in bound]
        self._captured_writes: Writes = tuple(weakref.ref(each) for each in self._captured if each in written)
        self._written_places = [place for place, each in enumerate(bound) if each in written]

    def _take(self, device: Device, sizes: Sequence[int]) -> list[Buffer]:
        first = len(self._taken)
        for nbytes in sizes:
            self._taken.append(call_device(device, self._pools[device].arena, nbytes, self._taken))
        return self._taken[first:]

    def _make_slots(self, storages: Sequence[Storage]) -> None:
        self._copied_in: list[tuple[int, Device, Region]] = []
        self._copied_out: list[tuple[int, Device, Region]] = []
        read, written = self.plan.state_read, self.plan.state_written
        places = {storage: place for place, storage in enumerate(self._parameters)}
        for device in self.plan.devices:
            own = [each for each in storages if each.home is device and (each in read or each in written)]
            layout = lay_out(dict.fromkeys(own, (0, 0)), device.capabilities)
            arenas = self._take(device, layout.arenas)
            for storage, slot in layout.slots.items():
                region = self._bound[storage] = Region(arenas[slot.arena], slot.offset, storage.nbytes)
                if storage.nbytes and storage in read:
                    self._copied_in.append((places[storage], device, region))
                if storage.nbytes and storage in written:
                    self._copied_out.append((places[storage], device, region))

    def region(self, device: Device, storage: Storage) -> Region:
        if storage.constant:
            return making_room(device, lambda: prepared(device, storage))
        if storage.home is device:
            return self._bound.get(storage) or region_of(storage)
        slot = self.plan.memory[device].slots[storage]
        return Region(self._arenas[device][slot.arena], slot.offset, storage.nbytes)

    def window(self, step: StreamIn) -> tuple[Bytes, Region]:
        """A streamed weight, which the host keeps in the device's layout, and where it goes."""
        device, storage = step.device, step.storage
        assert storage.constant is not None
        copies, place = host_copies_of(storage.constant), (device, storage.layout)
        if place not in copies or step.window not in self._windows:
            buffer = device.prepare(storage.constant, storage.layout)
            self._windows.setdefault(step.window, buffer)
            if place not in copies:
                kept = np.empty(buffer.nbytes, np.uint8) if step.blocking else device.pinned(buffer.nbytes)
                device.download(Region(buffer, 0, buffer.nbytes), kept)
                copies[place] = kept
        return copies[place], Region(self._windows[step.window], 0, self._windows[step.window].nbytes)

    def _compile(self) -> dict[Split, Executable]:
        streamed: dict[Storage, Region] = {}
        executables: dict[Split, Executable] = {}
        for step in self.plan.to_host.issue:
            if isinstance(step, StreamIn):
                streamed[step.storage] = call_device(step.device, self.window, step)[1]
            elif isinstance(step, Split):
                executables[step] = self._executable(step, streamed)
        return executables

    def _executable(self, split: Split, streamed: Mapping[Storage, Region]) -> Executable:
        device, first = split.device, split.nodes[0]
        if isinstance(first.op, PlannedLoop):
            regions = [self.region(device, view.storage) for view in first.inputs]
            body = Program(first.op.plan, dict(zip(first.op.parameters, regions, strict=True)), self._taken)
            return _Repeated(body, regions, first.op.count)
        inside = () if device.compiles_graphs else (view.storage for node in split.nodes for view in node.views)
        storages = dict.fromkeys((*inside, *split.live_in, *split.live_out))
        located = {storage: streamed.get(storage) or self.region(device, storage) for storage in storages}
        partition = Partition(split.nodes, located, split.live_in, split.live_out)
        compile = functools.partial(_Afresh if split.afresh else _compiled, device)
        watch = self.plan.watch
        build = functools.partial(watch, device, partition, compile) if watch else functools.partial(compile, partition)
        return holding([queue_of(device)], lambda: making_room(device, build))

    def _movable_executable(self) -> Executable | None:
        """The plan's only executable, if it rebinds. Copies between devices are tied to their regions."""
        if len(self.executables) != 1 or len(self.plan.devices) != 1:
            return None
        ((split, executable),) = self.executables.items()
        disabled = any(each.tags == {REBIND} for each in self.plan.disabled(split.device))
        if disabled or not executable.rebind(self._bound):
            return None
        self._bound, self._copied_in, self._copied_out = {}, [], []
        return executable

    def call(self, arguments: Arguments) -> list[Allocation]:
        """Queue a step, and give the memory of its results, which stay on their devices."""
        return holding(self._queues, self._call, arguments)

    def _call(self, arguments: Arguments) -> list[Allocation]:
        # Running out of memory must come before any state is written.
        results: list[Allocation] = []
        regions = {}
        for pool, storage in self._results:
            results.append(pool.result(storage.nbytes))
            regions[storage] = results[-1].region
        self._step(arguments, regions, to_host=False)
        if not self._movable:
            for result, (_, storage) in zip(results, self._results, strict=True):
                if storage.nbytes:
                    result.home.copy(self._made_in[storage], result.region)
        return results

    def submit(self, arguments: Arguments) -> Callable[[], Sequence[NDArray[Any]]]:
        """Queue a step, and give the call that waits for its results."""
        return functools.partial(self._collect, *holding(self._queues, self._submit, arguments))

    def _submit(self, arguments: Arguments) -> tuple[Frame, Outcome]:
        frame = self._step(arguments, dict(self._made_in), to_host=True)
        frame.outcome = Outcome()
        return frame, frame.outcome

    def _collect(self, frame: Frame, outcome: Outcome) -> Sequence[NDArray[Any]]:
        holding(self._queues, lambda: frame.finish() if frame.outcome is outcome else None)
        if outcome.error:
            raise outcome.error
        views = self.plan.graph.outputs
        return [from_stored(view.numpy(data), view.dtype) for view, data in zip(views, outcome.data, strict=True)]

    def repeat(self, regions: Sequence[Region], count: int) -> None:
        """Queue steps as part of another program's, which holds the locks and answers for what is written."""
        if self._movable:
            self._movable.rebind(dict(zip(self._parameters, regions, strict=True)))
        for _ in range(count):
            self._free_frame(False).issue({}, None)

    def _step(self, arguments: Arguments, results: dict[Storage, Region], to_host: bool) -> Frame:
        for storage in self._captured:
            if storage.damage:
                region_of(storage)
        frame, regions = self._free_frame(to_host), arguments.regions
        if self._movable:
            results.update(zip(self._parameters, regions))  # noqa: B905 (the keyword would double its cost)
            self._movable.rebind(results)
        for place, device, slot in self._copied_in:
            device.copy(regions[place], slot)
        writes = self._captured_writes
        for place in self._written_places:
            writes += (weakref.ref(arguments.arrays[place]),)
        try:
            if writes:
                self._issue_writing(frame, arguments, writes)
            else:
                frame.issue(arguments.inputs, None)
        except BaseException as error:
            self._frames[to_host].remove(frame)
            spoil(writes, f"a step that was writing it stopped part-way ({str(error) or 'interrupted'})")
            raise
        return frame

    def _issue_writing(self, frame: Frame, arguments: Arguments, writes: Writes) -> None:
        def expect() -> None:
            for queue in self._late_queues:
                queue.expect(writes)

        self._queues[0].writing = writes
        frame.issue(arguments.inputs, expect if self._late_queues else None)
        for place, device, slot in self._copied_out:
            expect()
            device.copy(slot, arguments.regions[place])
        self._queues[0].writing = ()

    def _free_frame(self, to_host: bool) -> Frame:
        frames = self._frames[to_host]
        if len(frames) == 1 and frames[0].idle:
            return frames[0]
        frame = next((each for each in frames if each.idle), frames[0] if len(frames) == MAX_FRAMES else None)
        if frame:
            frame.recycle()
            frames.remove(frame)
        frames.append(frame := frame or Frame(self.plan.to_host if to_host else self.plan.on_devices, self))
        return frame


def _compiled(device: Device, partition: Partition) -> Executable:
    return device.compile(partition)


@dataclass
class _Afresh(Executable):
    device: Device
    partition: Partition

    def launch(self) -> None:
        executable = self.device.compile(self.partition)
        executable.launch()
        self.device.synchronize()


@dataclass
class _Repeated(Executable):
    body: Program
    regions: Sequence[Region]
    count: int

    def launch(self) -> None:
        self.body.repeat(self.regions, self.count)

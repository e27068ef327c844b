"""Runs a plan: binds it to memory, compiles its splits once, and replays them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.contract.device import Buffer, Device, Executable, Partition, Region
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Bytes, Role, Storage
from crosstie.core.graph.dtypes import from_stored
from crosstie.core.planning.plan import Plan
from crosstie.core.planning.steps import (
    Collect,
    Download,
    PeerCopy,
    Record,
    Schedule,
    Split,
    Stage,
    Staging,
    Step,
    StreamIn,
    Upload,
    Wait,
)
from crosstie.core.runtime import timeline
from crosstie.core.runtime.arrays import allocate, flat_bytes, region_of
from crosstie.core.runtime.queues import Fence, Writes, queue_of
from crosstie.core.tracing.tensor import Tensor

SLOTS = 4
"""How many steps of one program can be in flight before the host waits for the oldest."""
_SLOT_ALIGNMENT = 64

Inputs = Mapping[Storage, NDArray[Any]]


class Program:
    """`bound` gives the arrays that were passed as arguments, for the storages that stood in for them."""

    def __init__(self, plan: Plan, bound: Mapping[Storage, Storage]) -> None:
        self.plan = plan
        self._bound = {stand_in: region_of(storage).buffer for stand_in, storage in bound.items()}
        touched = {each for split in plan.splits for each in split.live_in | split.live_out if each.role is Role.STATE}
        self._captured = [storage for storage in touched if storage not in bound]
        written = {storage for split in plan.splits for storage in split.live_out if storage.role is Role.STATE}
        self._writes = Writes([bound.get(storage, storage) for storage in written]) if written else None
        devices = {*plan.output_devices, *(split.device for split in plan.splits), *(each.home for each in touched)}
        self._queues = sorted((queue_of(device) for device in devices if device), key=lambda queue: queue.serial)
        self._frames: dict[bool, list[_Frame]] = {True: [], False: []}
        with self:
            self._windows: dict[int, Buffer] = {}
            self._arenas = {device: [*map(device.allocate, layout.arenas)] for device, layout in plan.memory.items()}
            streamed: dict[Storage, Region] = {}
            self.executables: dict[Split, Executable] = {}
            for step in plan.to_host.issue:
                if isinstance(step, StreamIn):
                    streamed[step.storage] = self.window(step)
                elif isinstance(step, Split):
                    partition = self._partition(step, streamed)
                    compiled = _Afresh(step.device, partition) if step.afresh else step.device.compile(partition)
                    self.executables[step] = compiled

    def __enter__(self) -> None:
        for queue in self._queues:
            queue.lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for queue in self._queues:
            if error:
                queue.fail(error)
            queue.lock.release()

    def region(self, device: Device, storage: Storage) -> Region:
        if storage.constant:
            if device not in storage.buffers:
                storage.buffers[device] = device.prepare(storage.constant, storage.layout)
            return Region(storage.buffers[device], 0, storage.buffers[device].nbytes)
        if storage.home is device:
            return Region(self._bound[storage], 0, storage.nbytes) if storage in self._bound else region_of(storage)
        slot = self.plan.memory[device].slots[storage]
        return Region(self._arenas[device][slot.arena], slot.offset, storage.nbytes)

    def window(self, step: StreamIn) -> Region:
        """Where a streamed weight goes. The host keeps the weight in the device's layout, prepared once."""
        device, storage = step.device, step.storage
        assert storage.constant is not None
        if device not in storage.host_copies or step.window not in self._windows:
            buffer = device.prepare(storage.constant, storage.layout)
            self._windows.setdefault(step.window, buffer)
            if device not in storage.host_copies:
                kept = np.empty(buffer.nbytes, np.uint8) if step.blocking else device.pinned(buffer.nbytes)
                device.download(Region(buffer, 0, buffer.nbytes), kept)
                storage.host_copies[device] = kept
        return Region(self._windows[step.window], 0, self._windows[step.window].nbytes)

    def _partition(self, split: Split, streamed: Mapping[Storage, Region]) -> Partition:
        inside = () if split.device.compiles_graphs else (view.storage for node in split.nodes for view in node.views)
        storages = dict.fromkeys((*inside, *split.live_in, *split.live_out))
        regions = {storage: streamed.get(storage) or self.region(split.device, storage) for storage in storages}
        return Partition(split.nodes, regions, split.live_in, split.live_out)

    def _issue(self, inputs: Inputs, to_host: bool) -> "_Frame":
        for storage in self._captured:
            if storage.damage:
                region_of(storage)
        frames = self._frames[to_host]
        frame = next((each for each in frames if each.idle), frames[0] if len(frames) == SLOTS else None)
        if frame:
            frame.recycle()
            frames.remove(frame)
        frames.append(frame := frame or _Frame(self.plan.to_host if to_host else self.plan.on_devices, self))
        try:
            frame.issue(self, inputs)
        except BaseException as error:
            frames.remove(frame)
            if self._writes:
                self._writes.spoil(f"a step that was writing it stopped part-way ({str(error) or 'interrupted'})")
            raise
        return frame

    def note_writes(self) -> None:
        if self._writes:
            for queue in self._queues:
                queue.unconfirmed[self._writes] = queue.marked + 1

    def call(self, inputs: Inputs) -> Sequence[Tensor]:
        """Queue a step, and give its results as new arrays on their devices."""
        with self:
            pairs = list(zip(self.plan.graph.outputs, self.plan.output_devices, strict=True))
            # Running out of memory must come before any state is written.
            tensors = [allocate(view.shape, view.dtype, device) for view, device in pairs]
            self._issue(inputs, to_host=False)
            for tensor, (view, device) in zip(tensors, pairs, strict=True):
                if view.size:
                    device.copy(self.region(device, view.storage), region_of(tensor.view.storage))
            return tensors

    def submit(self, inputs: Inputs) -> Callable[[], Sequence[NDArray[Any]]]:
        """Queue a step, and give the call that waits for its results."""
        with self:
            frame = self._issue(inputs, to_host=True)
            outcome = frame.outcome = _Outcome()

        def results() -> Sequence[NDArray[Any]]:
            with self:
                if frame.outcome is outcome:
                    frame.finish()
            if outcome.error:
                raise outcome.error
            views = self.plan.graph.outputs
            return [from_stored(view.numpy(data), view.dtype) for view, data in zip(views, outcome.data, strict=True)]

        return results


@dataclass
class _Afresh(Executable):
    device: Device
    partition: Partition

    def launch(self) -> None:
        executable = self.device.compile(self.partition)
        executable.launch()
        self.device.synchronize()


class _Outcome:
    data: Sequence[Bytes] = ()
    error: DeviceError | None = None


class _Frame:
    """One set of pinned slots and events, with the calls of a schedule bound to them."""

    def __init__(self, schedule: Schedule, program: Program) -> None:
        self._schedule = schedule
        self._fences = {s: Fence(s.device, queue_of(s.device)) for s in schedule.issue if isinstance(s, Record)}
        self._guards = [self._fences[step.point] for step in schedule.recycle if isinstance(step, Wait)]
        self._memory = _pin([step.target for step in schedule.issue if isinstance(step, Stage | Download)])
        self._inputs: dict[Storage, NDArray[Any]] = {}
        self._calls = [self._bind(step, program) for step in schedule.issue]
        self.outcome: _Outcome | None = None
        """Where the results go, until they have been collected."""

    def _bind(self, step: Step, program: Program) -> Callable[[], object]:
        match step:
            case Split():
                return program.executables[step].launch
            case Stage():
                return functools.partial(_stage, step, self._memory, self._inputs)
            case Upload(device, staging, blocking):
                memory, region = self._memory, program.region(device, staging.storage)
                return lambda: device.upload(memory[staging], region, blocking=blocking)
            case Download(device, staging):
                return functools.partial(_download, step, program.region(device, staging.storage), self._memory)
            case PeerCopy(device, storage, source):
                return functools.partial(device.copy, program.region(source, storage), program.region(device, storage))
            case StreamIn(device, storage, _, blocking):
                window = program.window(step)
                return functools.partial(device.upload, storage.host_copies[device], window, blocking=blocking)
            case Record():
                return functools.partial(self._fences[step].mark, step.event)
            case Wait(None, point):
                return self._fences[point].wait
        assert isinstance(step, Wait) and step.device
        return functools.partial(_hold, step.device, self._fences[step.point])

    @property
    def idle(self) -> bool:
        return self.outcome is None and all(fence.passed for fence in self._guards)

    def issue(self, program: Program, inputs: Inputs) -> None:
        self._inputs.update(inputs)
        recorder = timeline.recorder()
        for step, call in zip(self._schedule.issue, self._calls, strict=True):
            if isinstance(step, Split):
                program.note_writes()
            if recorder:
                recorder.run(step, call, program.executables[step] if isinstance(step, Split) else None)
            else:
                call()
        self._inputs.clear()
        if not self._schedule.finish:
            self._drop_pageable()

    def _drop_pageable(self) -> None:
        for staging in [staging for staging in self._memory if not staging.pinned_by]:
            del self._memory[staging]

    def finish(self) -> None:
        assert self.outcome is not None
        try:
            for step in self._schedule.finish:
                if isinstance(step, Wait):
                    self._fences[step.point].wait()
                elif isinstance(step, Collect):
                    self.outcome.data = [_own_copy(staging, self._memory) for staging in step.sources]
        except DeviceError as error:
            self.outcome.error, self.outcome = error, None
            raise
        if fault := next(filter(None, (fence.fault for fence in self._fences.values())), None):
            self.outcome.error = DeviceError(f"the device failed while this step was queued: {fault}")
        self.outcome = None
        self._drop_pageable()

    def recycle(self) -> None:
        if self.outcome:
            self.finish()
        for fence in self._guards:
            fence.wait()


def _pin(stagings: Sequence[Staging]) -> dict[Staging, Bytes]:
    memory: dict[Staging, Bytes] = {}
    for device in dict.fromkeys(each.pinned_by for each in stagings if each.pinned_by):
        own = [each for each in stagings if each.pinned_by is device]
        starts = np.cumsum([0, *(-(-each.storage.nbytes // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT for each in own)])
        block = device.pinned(int(starts[-1]))
        memory |= {each: block[start : start + each.storage.nbytes] for each, start in zip(own, starts, strict=False)}
    return memory


def _stage(step: Stage, memory: dict[Staging, Bytes], inputs: Inputs) -> None:
    data = memory[step.source] if step.source else flat_bytes(inputs[step.target.storage])
    if step.target.pinned_by:
        memory[step.target][:] = data
    else:
        memory[step.target] = data


def _download(step: Download, region: Region, memory: dict[Staging, Bytes]) -> None:
    if not step.target.pinned_by:
        memory[step.target] = np.empty(region.nbytes, np.uint8)
    step.device.download(region, memory[step.target], blocking=step.blocking)
    if step.blocking:
        queue_of(step.device).drained()


def _hold(device: Device, fence: Fence) -> None:
    assert fence.event is not None
    device.wait(fence.event)


def _own_copy(staging: Staging, memory: Mapping[Staging, Bytes]) -> Bytes:
    if not staging.storage.nbytes:
        return np.empty(0, np.uint8)
    return memory[staging].copy() if staging.pinned_by else memory[staging]

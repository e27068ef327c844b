"""One step in flight: its pinned memory and events, and the calls of a schedule bound to them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from crosstie.core.contract.device import Device, Executable, Region
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Bytes, Storage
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
from crosstie.core.runtime.queues import Fence, queue_of

_SLOT_ALIGNMENT = 64

Inputs = Mapping[Storage, NDArray[Any]]


class Compiled(Protocol):
    """What a frame asks of its program."""

    executables: dict[Split, Executable]

    def region(self, device: Device, storage: Storage) -> Region: ...
    def window(self, step: StreamIn) -> tuple[Bytes, Region]: ...


class Outcome:
    data: Sequence[Bytes] = ()
    error: DeviceError | None = None


class Frame:
    def __init__(self, schedule: Schedule, program: Compiled) -> None:
        self._schedule, self._executables = schedule, program.executables
        self._fences = {s: Fence(s.device, queue_of(s.device)) for s in schedule.issue if isinstance(s, Record)}
        self._guards = [self._fences[step.point] for step in schedule.recycle if isinstance(step, Wait)]
        stagings = [step.target for step in schedule.issue if isinstance(step, Stage | Download)]
        self._memory = _pin(stagings)
        self._pageable = [staging for staging in stagings if not staging.pinned_by]
        self._inputs: dict[Storage, NDArray[Any]] = {}
        self._calls = [self._bind(step, program) for step in schedule.issue]
        self.outcome: Outcome | None = None
        """Where the results go, until they have been collected."""

    def _bind(self, step: Step, program: Compiled) -> Callable[[], object]:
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
            case StreamIn(device, _, _, blocking):
                return functools.partial(device.upload, *program.window(step), blocking=blocking)
            case Record():
                return functools.partial(self._fences[step].mark, step.event)
            case Wait(None, point):
                return self._fences[point].wait
        assert isinstance(step, Wait) and step.device
        return functools.partial(_hold, step.device, self._fences[step.point])

    @property
    def idle(self) -> bool:
        return self.outcome is None and (not self._guards or all(fence.passed for fence in self._guards))

    def issue(self, inputs: Inputs, before_launch: Callable[[], object] | None) -> None:
        self._inputs.update(inputs)
        recorder = timeline.recorder()
        if recorder or before_launch:
            for step, call in zip(self._schedule.issue, self._calls, strict=True):
                if before_launch and isinstance(step, Split):
                    before_launch()
                if recorder:
                    recorder.run(step, call, self._executables[step] if isinstance(step, Split) else None)
                else:
                    call()
        else:
            for call in self._calls:
                call()
        self._inputs.clear()
        if self._pageable and not self._schedule.finish:
            self._drop_pageable()

    def _drop_pageable(self) -> None:
        for staging in self._pageable:
            self._memory.pop(staging, None)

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
    data = memory[step.source] if step.source else inputs[step.target.storage].ravel().view(np.uint8)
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

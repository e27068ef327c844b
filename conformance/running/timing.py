"""Times a trial as a model would run it: many like nodes in one launch, each on memory of its own."""

import time
from dataclasses import replace

from crosstie.conformance.harness.launching import Loaded, moved
from crosstie.conformance.harness.trials import Trial
from crosstie.core.contract.clocks import bytes_to_time, warm_up_seconds
from crosstie.core.contract.device import Device
from crosstie.core.graph import Storage

_MOST_COPIES = 256
_LONG_LAUNCH = 0.1
"""In seconds. A device that takes this long is held back by neither its launches nor its memory."""
_LEAST_SECONDS = 0.02
_TIMINGS = 3


def _with_own_data(storage: Storage) -> Storage:
    """A device may read a constant where it lies, so a twin needs other bytes."""
    constant = storage.constant
    assert constant is not None
    return replace(storage, constant=replace(constant, load=lambda: constant.load().copy()))


def _copy_of(trial: Trial) -> Trial:
    constants = {view.storage for node in trial.nodes for view in node.inputs if view.storage.constant}
    twins = {storage: _with_own_data(storage) for storage in constants}
    return replace(trial, nodes=tuple(moved(node, twins) for node in trial.nodes))


def _seconds_a_launch(loaded: Loaded, launches: int) -> float:
    start = time.perf_counter()
    for _ in range(launches):
        loaded.launch()
    loaded.device.synchronize()
    return (time.perf_counter() - start) / launches


def _seconds_a_copy(device: Device, trial: Trial, copies: int, piecemeal: bool, seconds: float = 0.0) -> float:
    loaded = Loaded(device, [_copy_of(trial) for _ in range(copies)], piecemeal)
    loaded.upload([trial.image()] * copies)
    _seconds_a_launch(loaded, 1)
    launches = 1
    while (first := _seconds_a_launch(loaded, launches)) * launches < _LEAST_SECONDS:
        launches *= 4
    others = (_seconds_a_launch(loaded, launches) for _ in range(max(_TIMINGS - 1, int(seconds / first / launches))))
    return min(first, *others) / copies


def seconds_of(device: Device, trial: Trial, piecemeal: bool) -> float:
    alone = _seconds_a_copy(device, trial, 1, piecemeal)
    copies = min(bytes_to_time(device) // trial.nbytes, int(_LONG_LAUNCH / alone), _MOST_COPIES)
    seconds = warm_up_seconds(device)
    return _seconds_a_copy(device, trial, max(copies, 1), piecemeal, seconds) if copies > 1 or seconds else alone

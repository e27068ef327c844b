"""Writes what the devices do as a timeline in the Trace Event format, which Perfetto opens."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from crosstie.core.contract.device import Device, Executable
from crosstie.core.graph import Node
from crosstie.core.planning.steps import Download, PeerCopy, Record, Split, Step, StreamIn, Upload
from crosstie.core.runtime import work

FORMAT_VERSION = 1
MAX_EVENTS = 300_000


def _name(node: Node) -> str:
    return getattr(node.op, "kind", None) or node.op.name


def _facts(node: Node) -> dict[str, Any]:
    origins = (part.origin for part in (node, *work.parts(node)) if part.origin)
    origin, route = next(origins, (_name(node), "native"))
    cost = {"bytes": work.bytes_moved(node), "flops": work.flops(node)}
    return {"op": node.op.name, "kernel": node.kernel, "origin": origin, "route": route, **cost}


class Recorder:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._lanes: dict[Device | None, int] = {None: 0}
        self._events: list[dict[str, Any]] = []

    def _add(self, device: Device | None, name: str, start: float, seconds: float, **details: Any) -> None:
        if details.get("bytes") and seconds > 0:
            details["GB/s"] = round(details["bytes"] / seconds / 1e9, 2)
        times = {"ts": round((start - self._start) * 1e6, 3), "dur": int(seconds * 1e9) / 1e3}
        lane = self._lanes.setdefault(device, len(self._lanes))
        self._events.append({"name": name, "ph": "X", "pid": 0, "tid": lane, **times, "args": details})

    def run(self, step: Step, call: Callable[[], object], executable: Executable | None) -> None:
        """Do a step and wait for it, so that its time is its own."""
        if isinstance(step, Record) or len(self._events) >= MAX_EVENTS:
            call()
            return
        device: Device | None = getattr(step, "device", None)
        start = time.perf_counter()
        durations = executable.profile() if executable else None
        if isinstance(step, Split) and durations is not None:
            for node, seconds in zip(step.nodes, durations, strict=True):
                self._add(device, _name(node), start, seconds, **_facts(node))
                start += seconds
            return
        call()
        if device:
            device.synchronize()
        seconds = time.perf_counter() - start
        match step:
            case Split():
                nbytes, flops = (sum(map(cost, step.nodes)) for cost in (work.bytes_moved, work.flops))
                self._add(device, "partition", start, seconds, bytes=nbytes, flops=flops)
            case Upload(_, staging) | Download(_, staging):
                self._add(device, type(step).__name__.lower(), start, seconds, bytes=staging.storage.nbytes)
            case PeerCopy(_, storage) | StreamIn(_, storage):
                self._add(device, str(step), start, seconds, bytes=storage.nbytes)
            case _:
                self._add(device, str(step), start, seconds)

    def document(self) -> dict[str, Any]:
        names = [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": lane, "args": {"name": str(device or "host")}}
            for device, lane in self._lanes.items()
        ]
        about = {"version": FORMAT_VERSION, "complete": len(self._events) < MAX_EVENTS}
        return {"traceEvents": names + self._events, "otherData": about}


_recorders: list[Recorder] = []


def recorder() -> Recorder | None:
    return _recorders[-1] if _recorders else None


@contextmanager
def timeline(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a lane per device, with the time and bytes of each kernel and copy that runs inside the block.

    Each step is waited for, so nothing overlaps and the block runs more slowly.

    >>> with ct.timeline("trace.json"):
    ...     print(ct.ones(2) + 1)
    [2. 2.]
    """
    with open(path, "w", encoding="utf-8") as file:
        _recorders.append(recording := Recorder())
        try:
            yield
        finally:
            _recorders.remove(recording)
            json.dump(recording.document(), file)

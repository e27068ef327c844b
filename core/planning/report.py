"""A plan in numbers and in words."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from crosstie.core.contract.device import Device
from crosstie.core.graph import Role, Storage
from crosstie.core.planning.steps import Download, PeerCopy, Split, Step, StreamIn, Upload, Wait

if TYPE_CHECKING:
    from crosstie.core.planning.plan import Plan


def size(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def _counted(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def _blocks_host(step: Step) -> bool:
    """A device that computes inside the call holds the host for its launch, and has nothing left to wait for."""
    if isinstance(step, Upload | Download | StreamIn):
        return step.blocking and not step.device.synchronous
    if isinstance(step, Split):
        return step.device.synchronous or step.afresh
    return isinstance(step, Wait) and step.device is None


def _copy(step: Step) -> tuple[str, int] | None:
    """The kind of copy that a step is, and its bytes."""
    match step:
        case Upload(device, staging, blocking) | Download(device, staging, blocking):
            way = f"host to {device}" if isinstance(step, Upload) else f"{device} to host"
            how = "within host memory" if device.synchronous else "blocking" if blocking else "queued, pinned"
            return f"{way}, {how}", staging.storage.nbytes
        case PeerCopy(device, storage, source):
            return f"{source} to its peer {device}, queued", storage.nbytes
        case StreamIn(device, storage):
            return f"weights streamed to {device}", storage.nbytes
    return None


def _memory(plan: Plan) -> dict[str, dict[str, Any]]:
    held: dict[Device, set[Storage]] = defaultdict(set)
    for split in plan.splits:
        for storage in split.live_in | split.live_out:
            held[storage.home or split.device].add(storage)
    windows = {step.window: step for step in plan.to_host.issue if isinstance(step, StreamIn)}.values()
    found = {}
    for device, storages in held.items():
        weights = [each for each in storages if each.role is Role.CONSTANT and not each.streamed]
        working = sum(plan.memory[device].arenas) if device in plan.memory else 0
        working += sum(step.storage.nbytes for step in windows if step.device is device)
        to_allocate = working + sum(each.nbytes for each in weights if not plan.prepared(device, each))
        found[device.name] = {
            "weights": sum(each.nbytes for each in weights),
            "state": sum(each.nbytes for each in storages if each.role is Role.STATE),
            "working": working,
            "capacity": device.info.memory_bytes,
            "fits": to_allocate <= device.free_memory() if device.info.memory_bytes else None,
        }
    return found


def _verdict(fits: bool | None, capacity: int) -> str:
    if fits is None:
        return "how much memory it has is not known"
    return f"this {'fits' if fits else 'does not fit'} in its {size(capacity)}"


def _driver_calls(plan: Plan, split: Split) -> int:
    replays = split.device.capabilities.without(plan.disabled(split.device)).replay
    return 1 if replays or split.device.compiles_graphs else len(split.nodes)


def summary(plan: Plan) -> dict[str, Any]:
    steps = plan.to_host.issue + plan.to_host.finish
    memory = _memory(plan)
    return {
        "splits": len(plan.splits),
        "launches": sum(1 if split.device.compiles_graphs else len(split.nodes) for split in plan.splits),
        "driver_calls": sum(_driver_calls(plan, split) for split in plan.splits),
        "copies": sum(_copy(step) is not None for step in steps),
        "host_waits": sum(map(_blocks_host, steps)),
        "fallbacks": [asdict(each) | {"count": count} for each, count in Counter(plan.fallbacks).items()],
        "declined": [asdict(each) | {"count": count} for each, count in Counter(plan.declined).items()],
        "devices": [split.device.name for split in plan.splits],
        "memory": memory,
        "fits": next((each["fits"] for each in memory.values() if not each["fits"]), True),
    }


def _describe_split(split: Split) -> str:
    ops = Counter(getattr(node.op, "kind", None) or node.op.name for node in split.nodes)
    how = "as one compiled graph" if split.device.compiles_graphs else "as " + _counted(len(split.nodes), "kernel")
    return f"{split.device} runs, {how}: " + ", ".join(f"{count} {op}" for op, count in ops.most_common())


def explain(plan: Plan) -> str:
    counts, steps = summary(plan), plan.to_host.issue + plan.to_host.finish
    copies: dict[str, list[int]] = defaultdict(list)
    for kind, nbytes in filter(None, map(_copy, steps)):
        copies[kind].append(nbytes)
    waits = Counter(
        str(step) if isinstance(step, Wait) else f"the host is held by a call to {getattr(step, 'device', '')}"
        for step in steps
        if isinstance(step, Wait) or _blocks_host(step)
    )
    sections = {
        "Splits": [_describe_split(split) for split in plan.splits],
        "Copies": [f"{way}: {_counted(len(all), 'copy', 'copies')}, {size(sum(all))}" for way, all in copies.items()],
        "Waits": [f"{wait}, {_counted(count, 'time')}" for wait, count in waits.items()],
        "Memory": [
            f"{name}: {size(each['weights'])} of weights, {size(each['state'])} of state and {size(each['working'])} "
            f"to work in; {_verdict(each['fits'], each['capacity'])}"
            for name, each in counts["memory"].items()
        ],
        "Fallbacks": [
            f"{count} x {each.op} from {each.device} runs {each.route}, because {each.reason}"
            for each, count in Counter(plan.fallbacks).items()
        ],
        "Fusions not made": [
            f"{count} x {each.rule} on {each.device}, because {each.reason}"
            for each, count in Counter(plan.declined).items()
        ],
    }
    totals = (
        f"One step has {_counted(counts['splits'], 'split')}, {_counted(counts['launches'], 'launch', 'launches')}, "
        f"{_counted(counts['copies'], 'copy', 'copies')} and {_counted(counts['host_waits'], 'host wait')}."
    )
    parts = ["\n  ".join([title, *(lines or ["none"])]) for title, lines in sections.items()]
    return "\n\n".join([totals, *parts])

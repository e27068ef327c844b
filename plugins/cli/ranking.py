"""A timeline's time, summed up by the op that the program asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from crosstie.plugins.cli.peak import Peak


@dataclass
class Row:
    device: str
    op: str
    route: str
    seconds: float = 0.0
    launches: int = 0
    bytes: int = 0
    flops: int = 0
    kernels: dict[str, float] = field(default_factory=dict)
    """The seconds of each, named `op/variant`."""

    def share_of(self, peak: Peak) -> float:
        """Of whichever limit it comes nearer to."""
        return max(self.bytes / peak.bytes, self.flops / peak.flops) / self.seconds if self.seconds else 0.0


def ranked(trace: Mapping[str, Any]) -> list[Row]:
    events = trace["traceEvents"]
    lanes = {event["tid"]: str(event["args"]["name"]) for event in events if event["ph"] == "M"}
    rows: dict[tuple[str, str, str], Row] = {}
    for event in (each for each in events if each["ph"] == "X"):
        facts, seconds = event["args"], event["dur"] / 1e6
        device = lanes[event["tid"]]
        name = "inputs and waits" if device == "host" else facts.get("origin", event["name"])
        key = device, str(name), str(facts.get("route", ""))
        row = rows.setdefault(key, Row(*key))
        row.seconds += seconds
        row.launches += 1
        row.bytes += facts.get("bytes", 0)
        row.flops += facts.get("flops", 0)
        if "kernel" in facts:
            kernel = f"{facts.get('op', event['name'])}/{facts['kernel']}"
            row.kernels[kernel] = row.kernels.get(kernel, 0.0) + seconds
    return sorted(rows.values(), key=lambda row: -row.seconds)

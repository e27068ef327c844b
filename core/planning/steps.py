"""The steps of a plan: launches, copies and waits, as data. The host issues them in order."""

from dataclasses import dataclass

from crosstie.core.contract.device import Device
from crosstie.core.graph import Node, Storage


@dataclass(frozen=True, eq=False)
class Staging:
    """Host memory that holds one storage's bytes.

    Pinned memory is one of a few rotating slots, which later steps use again. Pageable memory is new in each step.
    """

    storage: Storage
    pinned_by: Device | None

    def __repr__(self) -> str:
        return f"{self.storage} in " + (f"pinned memory of {self.pinned_by}" if self.pinned_by else "host memory")


@dataclass(frozen=True, eq=False)
class Split:
    """Launch consecutive nodes on one device."""

    device: Device
    nodes: tuple[Node, ...]
    live_in: frozenset[Storage]
    live_out: frozenset[Storage]
    afresh: bool = False
    """It is compiled for every launch and waited for, because the device cannot be trusted to replay."""

    def __repr__(self) -> str:
        return "\n".join([f"{self.device} runs:", *(f"  {node}" for node in self.nodes)])


@dataclass(frozen=True, eq=False)
class Stage:
    """The host fills staging memory from other staging memory or, with no source, from the caller's array."""

    target: Staging
    source: Staging | None = None

    def __repr__(self) -> str:
        return f"the host puts {self.target}"


@dataclass(frozen=True, eq=False)
class Upload:
    device: Device
    source: Staging
    blocking: bool

    def __repr__(self) -> str:
        return f"{self.device} uploads {self.source}" + (", blocking" if self.blocking else "")


@dataclass(frozen=True, eq=False)
class Download:
    device: Device
    target: Staging
    blocking: bool

    def __repr__(self) -> str:
        return f"{self.device} downloads {self.target}" + (", blocking" if self.blocking else "")


@dataclass(frozen=True, eq=False)
class PeerCopy:
    device: Device
    storage: Storage
    source: Device

    def __repr__(self) -> str:
        return f"{self.device} copies {self.storage} from its peer {self.source}"


@dataclass(frozen=True, eq=False)
class StreamIn:
    """Upload a weight that the device does not keep, into a window that weights of its kind take turns in."""

    device: Device
    storage: Storage
    window: int
    blocking: bool

    def __repr__(self) -> str:
        return f"{self.device} streams in {self.storage}" + (", blocking" if self.blocking else "")


@dataclass(frozen=True, eq=False)
class Record:
    """Mark a point in a queue. Without `event`, waiting for the point drains the whole queue."""

    device: Device
    event: bool

    def __repr__(self) -> str:
        return f"{self.device} records an event" if self.event else f"{self.device} reaches a point"


@dataclass(frozen=True, eq=False)
class Wait:
    """A device's queue, or with None the host, goes on only once the point has passed."""

    device: Device | None
    point: Record

    def __repr__(self) -> str:
        return f"{self.device or 'the host'} waits for {self.point.device}"


@dataclass(frozen=True, eq=False)
class Collect:
    """The host takes the results, and tells the caller that every launch of the step has finished."""

    sources: tuple[Staging, ...]

    def __repr__(self) -> str:
        return f"the host reads {[source.storage for source in self.sources]}"


Step = Split | Stage | Upload | Download | PeerCopy | StreamIn | Record | Wait | Collect


@dataclass(frozen=True)
class Schedule:
    issue: tuple[Step, ...]
    """Run by the call."""
    finish: tuple[Step, ...]
    """Run when the caller asks for the results, perhaps after later steps have been issued."""
    recycle: tuple[Step, ...]
    """Run after those, before this step's pinned slots serve another."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.issue + self.finish + self.recycle

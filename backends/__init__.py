"""The public names that a backend needs. The built-in backends, and the generator that they share, are subpackages."""

from crosstie.core import ops
from crosstie.core.cache import cached
from crosstie.core.contract.capabilities import Capabilities, Refusal
from crosstie.core.contract.device import (
    CONTRACT_VERSION,
    Backend,
    Buffer,
    Device,
    DeviceInfo,
    Event,
    Executable,
    GraphDevice,
    KernelDevice,
    Partition,
    Region,
)
from crosstie.core.contract.host_memory import HostMemory, host_memory_bytes
from crosstie.core.contract.rules import Replace, Rule, Surroundings, fuse, rule
from crosstie.core.graph import PLAIN, Bytes, Constant, Node, Op, Storage, View, expr
from crosstie.core.graph.dtypes import from_stored, to_stored
from crosstie.core.graph.formats import FORMATS

__all__ = [
    "CONTRACT_VERSION",
    "FORMATS",
    "PLAIN",
    "Backend",
    "Buffer",
    "Bytes",
    "Capabilities",
    "Constant",
    "Device",
    "DeviceInfo",
    "Event",
    "Executable",
    "GraphDevice",
    "HostMemory",
    "KernelDevice",
    "Node",
    "Op",
    "Partition",
    "Refusal",
    "Region",
    "Replace",
    "Rule",
    "Storage",
    "Surroundings",
    "View",
    "cached",
    "expr",
    "from_stored",
    "fuse",
    "host_memory_bytes",
    "ops",
    "rule",
    "to_stored",
]

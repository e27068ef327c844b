"""The public names that a backend needs. The built-in backends, and the generator that they share, are subpackages."""

from crosstie.core import expr, ops
from crosstie.core.cache import cached
from crosstie.core.capabilities import Capabilities, Refusal
from crosstie.core.device import (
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
from crosstie.core.dtypes import from_stored, to_stored
from crosstie.core.formats import FORMATS
from crosstie.core.graph import PLAIN, Bytes, Constant, Node, Op, Storage, View
from crosstie.core.host import HostMemory, host_memory_bytes
from crosstie.core.rules import Replace, Rule, Surroundings, fuse, rule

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

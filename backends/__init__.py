"""The public names that a backend needs. The built-in backends, and the generator that they share, are subpackages."""

from crosstie.backends import dtypes, expr, ops
from crosstie.core import cache, system
from crosstie.core.cache import cached
from crosstie.core.contract.capabilities import FASTEST_COPY, Capabilities, Refusal, formulas_in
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
from crosstie.core.contract.rules import Example, Proposal, Replace, Rule, Surroundings, fuse, rule
from crosstie.core.counts import ceil_div, power_of_two, round_up
from crosstie.core.graph import (
    PLAIN,
    Bytes,
    Constant,
    Node,
    Op,
    Role,
    Shape,
    Storage,
    View,
    dense_nbytes,
    dense_strides,
    merge_axes,
)
from crosstie.core.graph.dtypes import from_stored, to_stored
from crosstie.core.graph.formats import FORMATS, Format
from crosstie.core.progress import progress
from crosstie.core.tracing.emit import emit

__all__ = [
    "CONTRACT_VERSION",
    "FASTEST_COPY",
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
    "Example",
    "Executable",
    "Format",
    "GraphDevice",
    "HostMemory",
    "KernelDevice",
    "Node",
    "Op",
    "Partition",
    "Proposal",
    "Refusal",
    "Region",
    "Replace",
    "Role",
    "Rule",
    "Shape",
    "Storage",
    "Surroundings",
    "View",
    "cache",
    "cached",
    "ceil_div",
    "dense_nbytes",
    "dense_strides",
    "dtypes",
    "emit",
    "expr",
    "formulas_in",
    "from_stored",
    "fuse",
    "host_memory_bytes",
    "merge_axes",
    "ops",
    "power_of_two",
    "progress",
    "round_up",
    "rule",
    "system",
    "to_stored",
]

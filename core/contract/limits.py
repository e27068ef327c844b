"""What a planner must know of a device besides its results, as plain values that a certificate can hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crosstie.core.contract.capabilities import DEVICE_FEATURES, Capabilities
from crosstie.core.contract.device import Device
from crosstie.core.graph.dtypes import ELEMENT_TYPES
from crosstie.core.graph.expr import FUNCTIONS


class Limits(NamedTuple):
    memory_bytes: int
    max_allocation: int
    alignment: int
    features: tuple[str, ...]
    """Those of `DEVICE_FEATURES` that it declares."""
    dtypes: tuple[str, ...]
    matmul_dtypes: tuple[str, ...]
    functions: tuple[str, ...]
    synchronous: bool

    @staticmethod
    def of(device: Device) -> "Limits":
        declared = device.capabilities
        return Limits(
            int(device.info.memory_bytes),
            int(declared.max_allocation),
            int(declared.alignment),
            tuple(name for name in DEVICE_FEATURES if getattr(declared, name)),
            tuple(sorted(map(str, declared.dtypes))),
            tuple(sorted(map(str, declared.matmul_dtypes))),
            tuple(sorted(declared.functions)),
            device.synchronous,
        )

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Limits":
        fields: dict[str, Any] = {
            name: tuple(each) if isinstance(each, list) else each for name, each in record.items()
        }
        return Limits(**fields)

    def capabilities(self) -> Capabilities:
        """Names that only a later release knows are left out, since no program here can use them."""
        features: dict[str, Any] = {name: name in self.features for name in DEVICE_FEATURES}
        return Capabilities(
            **features,
            alignment=self.alignment,
            max_allocation=self.max_allocation,
            dtypes=frozenset(each for each in ELEMENT_TYPES if str(each) in self.dtypes),
            matmul_dtypes=frozenset(each for each in ELEMENT_TYPES if str(each) in self.matmul_dtypes),
            functions=frozenset(self.functions).intersection(FUNCTIONS),
        )

"""Registers the commands of conformance, and the check on a device's first use."""

from collections.abc import Sequence

from crosstie.core.contract.device import Device
from crosstie.core.graph import Node
from crosstie.core.hooks import Command, hookimpl


@hookimpl
def crosstie_commands() -> list[Command]:
    return [
        Command("conform", "crosstie.conformance.command:conform", "Test devices, and store their certificates."),
        Command("matrix", "crosstie.conformance.matrix.command:matrix", "Report what devices do, from certificates."),
        Command("new-backend", "crosstie.conformance.kit.command:new_backend", "Write the package of a new backend."),
    ]


@hookimpl
def crosstie_check(device: Device, nodes: Sequence[Node]) -> None:
    from crosstie.conformance.first_use.gate import check

    check(device, nodes)

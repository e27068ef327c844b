"""Registers the commands of conformance, the check on a device's first use, and that of running programs."""

from collections.abc import Callable, Sequence

from crosstie.core.contract.device import Device, Executable, Partition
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


@hookimpl
def crosstie_verify(
    device: Device,
    partition: Partition,
    compile: Callable[[Partition], Executable],
    rate: float,
    departed: Callable[[], None],
) -> Executable:
    from crosstie.conformance.first_use.verification import Verified

    return Verified(device, partition, compile, rate, departed)

"""The hooks that a plugin may implement. It is a module named in the `crosstie` entry-point group.

Every plugin is imported on every run, so keep that module light: import the rest inside the hook.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from crosstie.core.contract.device import Backend, Device, Executable, Partition
    from crosstie.core.contract.rules import Rule
    from crosstie.core.graph import Node

hookspec = pluggy.HookspecMarker("crosstie")
hookimpl = pluggy.HookimplMarker("crosstie")


@dataclass(frozen=True)
class Command:
    """A subcommand. `function`, as "module:name", is a typer command that is imported only when it is run."""

    name: str
    function: str
    summary: str


@hookspec
def crosstie_backends() -> Sequence[Backend]:
    """The backends that the plugin provides."""
    return ()


@hookspec
def crosstie_rules() -> Sequence[Rule]:
    """Rewrite rules for every device."""
    return ()


@hookspec
def crosstie_commands() -> Sequence[Command]:
    """Subcommands of `crosstie`."""
    return ()


@hookspec
def crosstie_check(device: Device, nodes: Sequence[Node]) -> None:
    """Test whatever these nodes need that the device's certificate does not yet cover, and store the results."""


@hookspec(firstresult=True)
def crosstie_verify(
    device: Device,
    partition: Partition,
    compile: Callable[[Partition], Executable],
    rate: float,
    departed: Callable[[], None],
) -> Executable | None:
    """An executable that rechecks this share of the nodes that it runs, and calls `departed` when it disables one."""
    return None

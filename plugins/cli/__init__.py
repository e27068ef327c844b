"""The `crosstie` command, and its subcommands for devices and models."""

from crosstie.core.hooks import Command, hookimpl


@hookimpl
def crosstie_commands() -> list[Command]:
    return [
        Command("devices", f"{__name__}.devices:devices", "List the devices present, and how to get the others."),
    ]

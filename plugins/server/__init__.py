"""A server with OpenAI's interface."""

from crosstie.core.hooks import Command, hookimpl


@hookimpl
def crosstie_commands() -> list[Command]:
    return [Command("serve", f"{__name__}.command:serve", "Serve a model with OpenAI's HTTP interface.")]

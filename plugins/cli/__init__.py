"""The `crosstie` command, and its subcommands for devices and models."""

from crosstie.core.hooks import Command, hookimpl

_SUMMARIES = {
    "devices": "List the devices present, and how to get the others.",
    "run": "Stream a model's reply to a prompt, or chat with it.",
    "bench": "Measure a model's tokens per second.",
    "plan": "Explain one decode step: what runs where, and what fell back.",
    "profile": "Rank a model's time by op, against the device's limits.",
}


@hookimpl
def crosstie_commands() -> list[Command]:
    return [Command(name, f"{__name__}.{name}:{name}", summary) for name, summary in _SUMMARIES.items()]

"""Model architectures. A package adds its own through the `crosstie_architectures` hook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import crosstie as ct

if TYPE_CHECKING:
    from crosstie.plugins.architectures.model import Model
    from crosstie.plugins.files import ModelFile


@dataclass(frozen=True)
class Architecture:
    """`name` is a file's `general.architecture`. `build` reads no weights: it only names them."""

    name: str
    build: Callable[[ModelFile], Model]


@ct.hookimpl
def crosstie_architectures() -> Sequence[Architecture]:
    from crosstie.plugins.architectures import gemma3, gemma4, gpt_oss, llama, qwen35, step35
    from crosstie.plugins.architectures.leftovers import leaving_nothing

    builds = {
        **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3moe", "phi3"), llama.build),
        **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), qwen35.build),
        **{"step35": step35.build, "gemma3": gemma3.build, "gemma4": gemma4.build, "gpt-oss": gpt_oss.build},
    }
    return [Architecture(name, leaving_nothing(build)) for name, build in builds.items()]


def build_model(file: ModelFile) -> Model:
    """The model that a file describes."""
    offered = ct.offered("crosstie_architectures")
    matches = [each for each in offered if each.name == file.architecture]
    if len(matches) == 1:
        model: Model = matches[0].build(file)
        return model
    known = ", ".join(sorted({each.name for each in offered}))
    problem = "which several plugins provide; uninstall all but one" if matches else f"but crosstie knows only {known}"
    raise file.metadata.error("general.architecture", f"is {file.architecture!r}, {problem}")

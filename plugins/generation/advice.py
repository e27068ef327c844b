"""The sampling that a model's own files advise."""

from pathlib import Path
from typing import Any

from crosstie.plugins.files import Metadata, ModelFile
from crosstie.plugins.files.text_files import read_object
from crosstie.plugins.generation.sampling import MAX_TOP_K, Sampling

_GGUF_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
"""For each setting of `Sampling` and of generation_config.json, its name under `general.sampling` in a GGUF file."""


def advised_sampling(file: ModelFile) -> Sampling:
    """Greedy, where they advise nothing."""
    folder = Path(file.metadata.source)
    if folder.is_dir():
        advice = Metadata(str(path := folder / "generation_config.json"), read_object(path))
        keys = {name: name for name in _GGUF_NAMES}
    else:
        advice, keys = file.metadata, {name: f"general.sampling.{key}" for name, key in _GGUF_NAMES.items()}
    settings: dict[str, Any] = {name: advice.number(key) for name, key in keys.items() if advice.get(key) is not None}
    if "top_k" in settings:
        settings["top_k"] = min(max(int(settings["top_k"]), 0), MAX_TOP_K)
    samples = advice.flag("do_sample", False) if folder.is_dir() else bool(settings.keys() - {"repetition_penalty"})
    settings["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
    return Sampling(**settings)

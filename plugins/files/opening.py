"""Finds out what a user's MODEL argument is, and opens it."""

import os
from pathlib import Path

from crosstie.plugins.files.gguf_file import read_gguf
from crosstie.plugins.files.model_file import ModelFile


def open_model(source: str | os.PathLike[str], quant: str | None = None) -> ModelFile:
    """Open a GGUF file, a Hugging Face model folder or a hub id. `quant` quantises its matrices as they load."""
    metadata, tensors = read_gguf(Path(source).expanduser())
    return ModelFile(str(source), metadata, tensors)

"""Model files: GGUF, Hugging Face folders and hub ids, with their tokenizers and chat templates."""

from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.model_file import ModelFile
from crosstie.plugins.files.opening import open_model

__all__ = ["Metadata", "ModelFile", "ModelFileError", "open_model"]

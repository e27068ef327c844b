"""Model files: GGUF, Hugging Face folders and hub ids, with their tokenizers and chat templates."""

from crosstie.plugins.files.errors import ModelFileError, PromptError, PromptTooLong
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.model_file import ModelFile
from crosstie.plugins.files.opening import open_model
from crosstie.plugins.files.text.stream import TextStream
from crosstie.plugins.files.text.tokenizer import Tokenizer

__all__ = [
    "Metadata",
    "ModelFile",
    "ModelFileError",
    "PromptError",
    "PromptTooLong",
    "TextStream",
    "Tokenizer",
    "open_model",
]

"""Finds out what a user's MODEL argument is, and opens it."""

import functools
import os
from pathlib import Path

import crosstie as ct
from crosstie.plugins.files import hub
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.folders import read_folder
from crosstie.plugins.files.gguf_file import read_gguf
from crosstie.plugins.files.model_file import ModelFile
from crosstie.plugins.files.quantising import converted, quant_type, quantised
from crosstie.plugins.files.text.sources import folder_tokenizer, gguf_tokenizer


def open_model(source: str | os.PathLike[str], quant: str | None = None) -> ModelFile:
    """Open a GGUF file, a Hugging Face model folder or a hub id. `quant` quantises its matrices as they load."""
    dtype = None if quant is None else quant_type(quant)
    name, path = os.fspath(source), _locate(source)
    if path.is_dir():
        metadata, weights, files = read_folder(path)
        load_tokenizer = functools.partial(folder_tokenizer, path)
    else:
        metadata, weights, files = read_gguf(path)
        load_tokenizer = functools.partial(gguf_tokenizer, metadata)
    weights = quantised(weights, dtype, files) if dtype else converted(weights, files)
    tensors = {key: ct.lazy_constant(each.load, each.shape, each.dtype, key) for key, each in weights.items()}
    return ModelFile(name, metadata, tensors, load_tokenizer)


def _locate(source: str | os.PathLike[str]) -> Path:
    if not os.fspath(source):
        raise ModelFileError("the model's name is empty; give a .gguf file, a model folder or a hub id")
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        if path.suffix == ".safetensors" or path.name == "config.json":
            raise ModelFileError(f"{path} is only part of a model; give its folder, {path.parent}")
        return path
    if isinstance(source, str) and hub.is_hub_id(source):
        return hub.fetch(source)
    raise ModelFileError(f"{path} does not exist; give a .gguf file, a model folder or a hub id such as OWNER/NAME")

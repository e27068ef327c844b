"""Finds an ONNX file that is named by a path, or as `OWNER/NAME:FILE.onnx` on the Hugging Face hub."""

from pathlib import Path, PurePosixPath

from onnx import external_data_helper

from crosstie.plugins.files import hub
from crosstie.plugins.onnx.errors import InvalidModel
from crosstie.plugins.onnx.reading import read_model


def locate(source: str) -> Path:
    """The file. From the hub, its external data is fetched with it."""
    repository, _, name = source.partition(":")
    if Path(source).exists() or not (name and hub.is_hub_id(source)):
        return Path(source)
    file = _downloaded(source, repository, name)
    tensors = filter(external_data_helper.uses_external_data, read_model(file)[0].graph.initializer)
    for location in {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}:
        if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
            raise InvalidModel(f"the external data of {source}, {location!r}, is outside the model's folder")
        _downloaded(source, repository, str(PurePosixPath(name).parent / location))
    return file


def _downloaded(source: str, repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # Its types depend on the client's HTTP library.
        raise hub.explained(source, error) from None

"""Finds an ONNX file that is named by a path, or as `OWNER/NAME:FILE.onnx` on the Hugging Face hub."""

from pathlib import Path, PurePosixPath

from crosstie.plugins.files import hub
from crosstie.plugins.onnx.errors import InvalidModel
from crosstie.plugins.onnx.external_data import locations
from crosstie.plugins.onnx.reading import read_model


def locate(source: str) -> Path:
    """The file. From the hub, its external data is fetched with it."""
    repository, _, name = source.partition(":")
    if not _is_on_the_hub(source):
        return Path(source)
    file = _downloaded(source, repository, name)
    for location in sorted(locations(read_model(file)[0])):
        if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
            raise InvalidModel(f"the external data of {source}, {location!r}, is outside the model's folder")
        _downloaded(source, repository, str(PurePosixPath(name).parent / location))
    return file


def companion(source: str, name: str) -> Path | None:
    """A file that is published with a model: beside it or a folder above, or at the top of its repository."""
    if not _is_on_the_hub(source):
        return next((file for folder in Path(source).absolute().parents[:2] if (file := folder / name).is_file()), None)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(source.partition(":")[0], name))
    except EntryNotFoundError:
        return None
    except Exception as error:
        raise hub.explained(source, error) from None


def _is_on_the_hub(source: str) -> bool:
    return ":" in source and hub.is_hub_id(source) and not Path(source).exists()


def _downloaded(source: str, repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # Its types depend on the client's HTTP library.
        raise hub.explained(source, error) from None

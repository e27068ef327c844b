"""The files in which a model keeps its large tensors."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, helper, numpy_helper

from crosstie.plugins.files import ModelFileError
from crosstie.plugins.files.mapped import MappedFile
from crosstie.plugins.onnx.errors import InvalidModel

MAX_OPEN_FILES = 32
"""Some models have a file for each tensor. Those beyond so many are read at once."""


class ExternalData:
    """Its files stay open, so a session keeps its weights when they are deleted or another export takes their names."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._open: dict[Path, MappedFile] = {}

    def reader(self, tensor: TensorProto) -> Callable[[], bytes]:
        """What gives the tensor's bytes. That they are there is checked now."""
        fields, nbytes = _fields(tensor), _stored_bytes(tensor)
        path = self._path(tensor.name, fields.get("location", ""))
        start, length = fields.get("offset", "0"), fields.get("length", str(nbytes))
        if not start.isdecimal() or length != str(nbytes):
            raise InvalidModel(f"{tensor.name!r} takes {nbytes} bytes, but its external data is {length} from {start}")
        try:
            file = self._open.get(path) or MappedFile(path)
        except ModelFileError as error:
            raise InvalidModel(str(error)) from None
        if int(start) + nbytes > file.size:
            raise InvalidModel(f"{path} is truncated: it ends before the external data of {tensor.name!r}")
        if path in self._open or len(self._open) < MAX_OPEN_FILES:
            self._open[path] = file
            return functools.partial(_read, file, int(start), nbytes)
        data = _read(file, int(start), nbytes)
        return lambda: data

    def _path(self, name: str, location: str) -> Path:
        if (model := self._model) is None:
            raise InvalidModel(f"{name!r} is external data, in {location!r}; give the model as a path, not as bytes")
        # In the hub's cache, the model and its data are both links into one other folder.
        path, folders = (model.parent / location).resolve(), (model.parent.resolve(), model.resolve().parent)
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise InvalidModel(f"the external data of {name!r}, {location!r}, is outside the model's folder")
        if not path.is_file():
            raise InvalidModel(f"the external data of {name!r}, {location!r}, is missing from {model.parent}")
        return path


def locations(model: ModelProto) -> set[str]:
    """The names of a model's files, also of those that only a subgraph or a constant node has."""
    external = (each for each in _tensors(model) if each.data_location == TensorProto.EXTERNAL)
    return {_fields(each).get("location", "") for each in external}


def _tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)


def _fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _stored_bytes(tensor: TensorProto) -> int:
    eight = np.zeros(8, helper.tensor_dtype_to_np_dtype(tensor.data_type))
    return -(-math.prod(tensor.dims) * len(numpy_helper.from_array(eight).raw_data) // 8)


def _read(file: MappedFile, offset: int, nbytes: int) -> bytes:
    try:
        return bytes(file.map(offset, nbytes))
    except ModelFileError as error:
        raise InvalidModel(str(error)) from None

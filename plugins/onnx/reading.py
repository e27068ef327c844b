"""Reads a model's file, and the tensors that it holds or names."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import InvalidModel
from crosstie.plugins.onnx.values import Value

Source = str | os.PathLike[str] | bytes | ModelProto
_FLOATS_ON_THE_HOST = 16
"""Larger arrays of floats are weights, where integers may still be shapes and indices."""


def read_model(source: Source) -> tuple[ModelProto, Path | None]:
    """The model, and its file if it has one."""
    path = None if isinstance(source, bytes | ModelProto) else Path(source)
    name = path or "the model"
    try:
        data = path.read_bytes() if path else source
        model = onnx.load_model_from_string(data) if isinstance(data, bytes) else data
    except OSError as error:
        raise InvalidModel(f"cannot read {name}: {error.strerror}") from None
    except DecodeError:
        raise InvalidModel(f"{name} is not an ONNX file, or is truncated") from None
    assert isinstance(model, ModelProto)
    if not (model.graph.output and model.opset_import):
        raise InvalidModel(f"{name} has no outputs or no opset: it is not an ONNX model, or is truncated")
    return model, path


def _external_file(tensor: TensorProto, location: str, model: Path | None) -> Path:
    if model is None:
        raise InvalidModel(f"{tensor.name!r} is external data, in {location!r}; give the model as a path, not as bytes")
    # In the hub's cache, the model and its data are both links into one other folder.
    file, folders = (model.parent / location).resolve(), (model.parent.resolve(), model.resolve().parent)
    if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise InvalidModel(f"the external data of {tensor.name!r}, {location!r}, is outside the model's folder")
    if not file.is_file():
        raise InvalidModel(f"the external data of {tensor.name!r}, {location!r}, is missing from {model.parent}")
    return file


def _stored_bytes(tensor: TensorProto) -> int:
    one_by_eight = np.zeros(8, helper.tensor_dtype_to_np_dtype(tensor.data_type))
    return -(-math.prod(tensor.dims) * len(numpy_helper.from_array(one_by_eight).raw_data) // 8)


def read_tensor(tensor: TensorProto | SparseTensorProto, model: Path | None) -> Value:
    """A small tensor as numpy's array. A weight is read only when a device needs it, but is checked now."""
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor, model)
    code, shape, file, offset = tensor.data_type, tuple(tensor.dims), None, 0
    floating = values.dtype_for(code).floating
    if min(shape, default=0) < 0:
        raise InvalidModel(f"the tensor {tensor.name!r} has the shape {shape}")
    if tensor.data_location == TensorProto.EXTERNAL:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        file, nbytes = _external_file(tensor, fields.get("location", ""), model), _stored_bytes(tensor)
        start, length = fields.get("offset", "0"), fields.get("length", str(nbytes))
        if not start.isdecimal() or length != str(nbytes):
            raise InvalidModel(f"{tensor.name!r} takes {nbytes} bytes, but its external data is {length} from {start}")
        if (offset := int(start)) + nbytes > file.stat().st_size:
            raise InvalidModel(f"{file} is truncated: it ends before the external data of {tensor.name!r}")

    def load() -> NDArray[Any]:
        whole = tensor
        if file:
            data = np.fromfile(file, np.uint8, nbytes, offset=offset).tobytes()
            whole = TensorProto(dims=shape, data_type=code, raw_data=data)
        try:
            return numpy_helper.to_array(whole)
        except ValueError:
            raise InvalidModel(f"the data of {tensor.name!r} does not fill its shape {shape}") from None

    if values.numpy_computes(code) and math.prod(shape) <= (_FLOATS_ON_THE_HOST if floating else values.HOST_ELEMENTS):
        return load()
    return values.lazy(load, shape, code, tensor.name)


def _dense(tensor: SparseTensorProto, model: Path | None) -> Value:
    entries, places = (values.to_numpy(read_tensor(part, model)) for part in (tensor.values, tensor.indices))
    dense = np.zeros(tuple(tensor.dims), entries.dtype)
    dense.flat[np.ravel_multi_index(places.T, dense.shape) if places.ndim > 1 else places] = entries
    return values.to_tensor(dense)

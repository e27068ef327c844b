"""Reads a model's file, and the tensors that it holds or names."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import InvalidModel
from crosstie.plugins.onnx.external_data import ExternalData
from crosstie.plugins.onnx.values import Value

Source = str | os.PathLike[str] | bytes | ModelProto
_ORT_FORMAT = b"ORTM"
_FLOATS_ON_THE_HOST = 16
"""Larger arrays of floats are weights, where integers may still be shapes and indices."""


def read_model(source: Source) -> tuple[ModelProto, Path | None]:
    """The model, and its file if it has one."""
    path = None if isinstance(source, bytes | ModelProto) else Path(source)
    name = path or "the model"
    try:
        data = path.read_bytes() if path else source
        if isinstance(data, bytes) and data[4:8] == _ORT_FORMAT:
            raise InvalidModel(f"{name} is in onnxruntime's own .ort format; give the .onnx file that it was made from")
        model = onnx.load_model_from_string(data) if isinstance(data, bytes) else data
    except OSError as error:
        raise InvalidModel(f"cannot read {name}: {error.strerror}") from None
    except DecodeError:
        raise InvalidModel(f"{name} is not an ONNX file, or is truncated") from None
    assert isinstance(model, ModelProto)
    if not (model.graph.output and model.opset_import):
        raise InvalidModel(f"{name} has no outputs or no opset: it is not an ONNX model, or is truncated")
    return model, path


def read_tensor(tensor: TensorProto | SparseTensorProto, external: ExternalData) -> Value:
    """A small tensor as numpy's array. A weight is read only when a device needs it, but is checked now."""
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor, external)
    code, shape = tensor.data_type, tuple(tensor.dims)
    floating = values.dtype_for(code).floating
    if min(shape, default=0) < 0:
        raise InvalidModel(f"the tensor {tensor.name!r} has the shape {shape}")
    read = external.reader(tensor) if tensor.data_location == TensorProto.EXTERNAL else None

    def load() -> NDArray[Any]:
        whole = TensorProto(dims=shape, data_type=code, raw_data=read()) if read else tensor
        try:
            return numpy_helper.to_array(whole)
        except ValueError:
            raise InvalidModel(f"the data of {tensor.name!r} does not fill its shape {shape}") from None

    if values.numpy_computes(code) and math.prod(shape) <= (_FLOATS_ON_THE_HOST if floating else values.HOST_ELEMENTS):
        return load()
    return values.lazy(load, shape, code, tensor.name)


def _dense(tensor: SparseTensorProto, external: ExternalData) -> Value:
    entries, places = (values.to_numpy(read_tensor(part, external)) for part in (tensor.values, tensor.indices))
    dense = np.zeros(tuple(tensor.dims), entries.dtype)
    dense.flat[np.ravel_multi_index(places.T, dense.shape) if places.ndim > 1 else places] = entries
    return values.to_tensor(dense)

"""onnxruntime's `OrtValue` and `IOBinding`, with which inputs and outputs stay on a device from one run to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import helper

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import InvalidInput, Unsupported, supported
from crosstie.plugins.onnx.values import Value

_NO_ADDRESSES = "binding memory by its address is not supported; bind an OrtValue, such as OrtValue(ct.from_dlpack(x))"


def _device(device_type: str, device_id: int) -> ct.Device | None:
    """None stands for the host, whose arrays are numpy's."""
    return None if device_type == "cpu" else ct.find_device(f"{device_type}:{device_id}")


def _moved(array: Value, device: ct.Device | None) -> Value:
    """A copy, which nothing else holds."""
    if device is None:
        return values.to_numpy(array)
    if isinstance(array, Tensor) and array.device is device:
        return values.as_type(array.copy(), values.code_of(array))
    return values.to_tensor(values.to_numpy(array), device)


class OrtValue:
    """Holds numpy's array, whose memory it shares, or crosstie's."""

    def __init__(self, array: NDArray[Any] | Tensor) -> None:
        supported(isinstance(array, np.ndarray | Tensor), f"an OrtValue of a {type(array).__name__}")
        self.array = array

    @property
    def device(self) -> ct.Device | None:
        return self.array.device if isinstance(self.array, Tensor) else None

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """`device_type` is the name of any backend."""
        device = _device(device_type, device_id)
        return cls(_moved(numpy_obj, device) if device else numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        dtype = helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype), device_type, device_id)

    def numpy(self) -> NDArray[Any]:
        return self.array if isinstance(self.array, np.ndarray) else np.asarray(values.to_numpy(self.array))

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def element_type(self) -> int:
        return values.code_of(self.array)

    def data_type(self) -> str:
        return f"tensor({values.type_name(self.element_type())})"

    def device_name(self) -> str:
        return self.device.backend if self.device else "cpu"

    def is_tensor(self) -> bool:
        return True

    def data_ptr(self) -> NoReturn:
        raise Unsupported(_NO_ADDRESSES)

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        new = data if isinstance(data, OrtValue) else OrtValue(data)
        self._require_like(new)
        self._write(_moved(new.array, self.device))

    def _require_like(self, new: OrtValue) -> None:
        if (new.data_type(), new.shape()) != (self.data_type(), self.shape()):
            raise InvalidInput(
                f"an OrtValue of {self.data_type()}{self.shape()} cannot hold {new.data_type()}{new.shape()}"
            )

    def _write(self, array: Value) -> None:
        """It is on the same device, and shares no memory with this one."""
        self.array[...] = array
        # Reading an element waits for the write, which a library that shares the memory would not do.
        np.asarray(self.array[(slice(1),) * self.array.ndim])


class IOBinding:
    """The inputs of a run, and where its outputs go."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.places: dict[str, OrtValue | ct.Device | None] = {}
        """For each output: what it is written into, or its device, or None for the host."""
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_input(self, name: str, *address: Any, **named: Any) -> NoReturn:
        raise Unsupported(_NO_ADDRESSES)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """As in onnxruntime, the type and the shape only describe the memory at `buffer_ptr`."""
        if buffer_ptr is not None:
            raise Unsupported(_NO_ADDRESSES)
        self.places[name] = _device(device_type, device_id)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.places[name] = ortvalue

    def deliver(self, results: Sequence[Value]) -> None:
        """All are copied before any is written, since an output may be a view of an input that another overwrites."""
        self._outputs, outputs = [], []
        for place, result in zip(self.places.values(), results, strict=True):
            supported(isinstance(result, np.ndarray | Tensor), "binding an output that is not a tensor")
            outputs.append(OrtValue(_moved(result, place.device if isinstance(place, OrtValue) else place)))
        for place, output in zip(self.places.values(), outputs, strict=True):
            if isinstance(place, OrtValue):
                place._require_like(output)
                place._write(output.array)
            self._outputs.append(place if isinstance(place, OrtValue) else output)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [values.to_numpy(each.array) for each in self._outputs]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.places.clear()
        self._outputs = []

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a run has finished writing to the values that are bound when it returns."""

    synchronize_outputs = synchronize_inputs

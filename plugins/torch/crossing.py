"""How tensors and their types cross between PyTorch and crosstie."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.steps import Layout

TYPES = {
    torch.bool: ct.boolean,
    torch.int8: ct.i8,
    torch.int16: ct.i16,
    torch.int32: ct.i32,
    torch.int64: ct.i64,
    torch.uint8: ct.u8,
    torch.uint16: ct.u16,
    torch.uint32: ct.u32,
    torch.uint64: ct.u64,
    torch.float16: ct.f16,
    torch.bfloat16: ct.bf16,
    torch.float32: ct.f32,
    torch.float64: ct.f64,
}


def obstacle(layout: Layout) -> str:
    """What keeps such a tensor from crossing, if anything does."""
    if layout.dtype not in TYPES:
        return f"in {layout.dtype}"
    return "" if layout.device.type in ("cpu", "cuda") else f"on {layout.device.type}"


def device_at(place: Any) -> ct.Device:
    """Our device for one of PyTorch's."""
    device = to_crosstie(_token(place)).device if place.type == "cuda" else None
    return device or ct.find_device("cpu")


@functools.cache
def _token(place: Any) -> Any:
    return torch.zeros(1, device=place)


def to_crosstie(tensor: Any, device: ct.Device | None = None) -> Tensor:
    """It shares the memory if the device can use that. On CUDA, our stream then waits for PyTorch's current one."""
    if tensor.is_cuda and device and not device.dlpack_device:
        tensor = tensor.cpu()
    if tensor.data_ptr() % tensor.itemsize:  # As from `torch.frombuffer` with an offset.
        tensor = tensor.clone()
    with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
        return ct.from_dlpack(tensor.detach().resolve_neg(), device=device)


def in_layout(tensor: Any, layout: Layout) -> Any:
    """A tensor of this layout, from one that `Bridge.give` made of an array whose axes are in the layout's order."""
    if tensor is None:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
    tensor = tensor.to(layout.device)
    if layout.dense and not layout.offset:
        return tensor.as_strided_(layout.shape, layout.strides)
    return laid_out(tensor.permute(np.argsort(layout.order).tolist()), layout)


def laid_out(tensor: Any, layout: Layout) -> Any:
    """The tensor with the layout's strides, which the views that were recorded rely on."""
    axes = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if all(length < 2 or wanted == stride for length, wanted, stride in axes):
        return tensor
    result = tensor.new_empty_strided(layout.shape, layout.strides)
    once = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    result[once] = tensor[once]
    return result


def as_constant(tensor: Any) -> Tensor:
    """Its values are read when a device prepares it."""

    def load() -> NDArray[Any]:
        values = tensor.resolve_neg().cpu().contiguous()
        return np.from_dlpack(values.view(torch.uint16) if values.dtype is torch.bfloat16 else values)

    return ct.lazy_constant(load, tensor.shape, TYPES[tensor.dtype])

"""Takes a call's tensors to a device, and brings its results back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.crossing import to_crosstie

_ADDRESSES_KEPT = 256
_HOST = (1, 0)
"""As DLPack names it."""


class Bridge:
    """Results come back on the host, so a PyTorch that was built without CUDA can use `cuda` too."""

    def __init__(self, device: ct.Device) -> None:
        self._device = device

    def take(self, tensors: Sequence[Any]) -> list[Tensor]:
        return [to_crosstie(each, self._device) for each in tensors]

    def give(self, arrays: Sequence[Tensor]) -> list[Any]:
        """None for an empty array."""
        return [torch.from_dlpack(each.__dlpack__(dl_device=_HOST)) if each.size else None for each in arrays]

    def finish(self) -> None:
        """Follows every `take`, even if the call has failed."""


class _Point(NamedTuple):
    """A stream, with an event that marks how far it has come."""

    stream: Any
    event: Any

    def hold(self, other: "_Point") -> None:
        self.event.record(self.stream)
        self.event.wait(other.stream)


@functools.lru_cache(64)
def _point(gpu: int, handle: int) -> _Point:
    stream = torch.cuda.ExternalStream(handle, gpu) if handle else torch.cuda.default_stream(gpu)
    return _Point(stream, torch.cuda.Event())


def current_stream(gpu: int) -> Any:
    """As `torch.cuda.current_stream`, in a tenth of its time."""
    return _point(gpu, torch._C._cuda_getCurrentRawStream(gpu)).stream


def at_address(gpu: int, address: int, dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A tensor that does not own its memory."""
    place, reach = torch.device("cuda", gpu), sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1
    memory = torch._C._construct_storage_from_data_pointer(address, place, reach * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=place).set_(memory, 0, shape, strides)


class GpuBridge(Bridge):
    """To `cuda`, from tensors on GPUs. The two streams wait for each other, and the host waits for neither.

    PyTorch reuses memory in the order of its stream. So an array need not own a tensor's memory, and can serve every
    later tensor that lies there.
    """

    def __init__(self, device: ct.Device, gpu: int) -> None:
        super().__init__(device)
        self._gpu, self._ours = gpu, _point(gpu, device.stream)
        self._array_at = functools.lru_cache(_ADDRESSES_KEPT)(
            lambda *where: to_crosstie(at_address(gpu, *where), device)
        )

    def _theirs(self) -> _Point:
        return _point(self._gpu, torch._C._cuda_getCurrentRawStream(self._gpu))

    def _array(self, tensor: Any) -> Tensor:
        if tensor.get_device() != self._gpu or tensor.is_neg() or not tensor.numel():
            return to_crosstie(tensor, self._device)
        return self._array_at(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())

    def take(self, tensors: Sequence[Any]) -> list[Tensor]:
        arrays = [self._array(each) for each in tensors]
        # Even with no tensor: a result that PyTorch has dropped is ours to write again, but it may still be reading it.
        self._theirs().hold(self._ours)
        return arrays

    def give(self, arrays: Sequence[Tensor]) -> list[Any]:
        if not all(each.size and each.device is self._device for each in arrays):
            return [torch.from_dlpack(each) if each.size else None for each in arrays]
        return [torch._C._from_dlpack(each.__dlpack__(stream=-1)) for each in arrays]

    def finish(self) -> None:
        self._ours.hold(self._theirs())


def bridge_to(device: ct.Device, place: Any) -> Bridge:
    """`place` is where PyTorch has the tensors."""
    return (
        GpuBridge(device, device.dlpack_device[1]) if place.type == "cuda" and device.dlpack_device else Bridge(device)
    )

"""Parameters and buffers as constants, which devices prepare once, and how a change to one is seen."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from crosstie import Tensor
from crosstie.plugins.torch.crossing import as_constant
from crosstie.plugins.torch.steps import Buffer

COMPARED_WHOLE = 4096
"""Up to so many bytes, all of a weight is compared on each call."""
BYTES_SAMPLED = 64
CHANGES_IN_A_ROW = 3
"""After so many calls with a change before each, the weights that changed are passed as inputs are."""
PROGRAMS_KEPT = 256


def span(tensor: Any) -> tuple[int, int]:
    """The bytes of its storage that a tensor lies between."""
    start = tensor.storage_offset()
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return start * tensor.itemsize, (start + reach if tensor.numel() else start) * tensor.itemsize


def _stamps(tensors: Sequence[Any]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), each._version) for each in tensors]


def _read(samples: Sequence[Any]) -> bytes:
    joined = np.concatenate(samples) if isinstance(samples[0], np.ndarray) else torch.cat(samples).cpu().numpy()
    return bytes(joined.data)


class _Weight:
    """A tensor as it was when its constant was made. It holds the memory, so no other tensor can get its address."""

    def __init__(self, tensor: Any) -> None:
        self.constant = as_constant(tensor.detach())
        start, stop = span(tensor)
        # An odd step visits every byte of an element in turn.
        step = 1 if stop - start <= COMPARED_WHOLE else (stop - start) // BYTES_SAMPLED | 1
        sample = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:stop:step]
        self.sample = sample if sample.is_cuda else np.from_dlpack(sample)  # numpy joins them several times as fast.
        self._stamp, self._seen = self._stamp_of(tensor), _read([self.sample])

    @staticmethod
    def _stamp_of(tensor: Any) -> Any:
        return _stamps([tensor]), tensor.shape, tensor.stride(), tensor.dtype

    def matches(self, tensor: Any) -> bool:
        return bool(self._stamp == self._stamp_of(tensor)) and self._seen == _read([self.sample])


_weights = WeakIdKeyDictionary()
"""Shared, so that all graphs of a model use the same constants."""


def _weight(tensor: Any) -> _Weight:
    weight: _Weight | None = _weights.get(tensor)
    if weight is None or not weight.matches(tensor):
        weight = _weights[tensor] = _Weight(tensor)
    return weight


class Instance:
    """The constants of one instance of a model, with the programs that hold them."""

    def __init__(self, tensors: Mapping[Buffer, Any], make_program: Callable[..., Any]) -> None:
        self.weights = {buffer: _weight(tensor) for buffer, tensor in tensors.items()}
        self.changes = 0
        constants: dict[Buffer, Tensor] = {buffer: each.constant for buffer, each in self.weights.items()}
        self.program = functools.lru_cache(PROGRAMS_KEPT)(functools.partial(make_program, constants))
        self._stamps = _stamps(list(tensors.values()))
        by_device: dict[Any, list[Any]] = {}
        for each in self.weights.values():
            by_device.setdefault(each.sample.device, []).append(each.sample)
        self._samples = [(samples, _read(samples)) for samples in by_device.values()]

    def is_current(self, given: Mapping[Buffer, Any]) -> bool:
        """A write through `.data` or numpy leaves no mark on a tensor, so samples of the bytes are compared too."""
        stamps = _stamps([given[buffer] for buffer in self.weights])
        return stamps == self._stamps and all(_read(samples) == seen for samples, seen in self._samples)


class Instances:
    """PyTorch gives one graph the weights of every instance of a class. Each is kept while its weights live."""

    def __init__(self, buffers: Sequence[Buffer], make_program: Callable[..., Any]) -> None:
        self._buffers, self._make_program = buffers, make_program
        self._known: dict[tuple[int, ...], tuple[Instance, list[Any]]] = {}

    def current(self, given: Mapping[Buffer, Any]) -> Instance:
        key = tuple([id(given[buffer]) for buffer in self._buffers])
        old, watchers = self._known.get(key, (None, []))
        if old and old.is_current(given):
            old.changes = 0
            return old
        if old is None:
            # A tensor that was made in inference mode counts no versions, so it cannot be a constant.
            fixed = [buffer for buffer in self._buffers if not given[buffer].is_inference()]
            watchers = [weakref.ref(given[buffer], lambda _: self._known.pop(key, None)) for buffer in self._buffers]
        elif old.changes + 1 < CHANGES_IN_A_ROW:
            fixed = list(old.weights)
        else:
            fixed = [buffer for buffer, weight in old.weights.items() if weight.matches(given[buffer])]
        new = Instance({buffer: given[buffer] for buffer in fixed}, self._make_program)
        new.changes = old.changes + 1 if old else 0
        self._known[key] = new, watchers
        return new

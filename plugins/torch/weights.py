"""Parameters and buffers as constants, which devices prepare once, and how a change to one is seen."""

import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from crosstie import Tensor
from crosstie.plugins.torch.bridges import at_address, current_stream
from crosstie.plugins.torch.crossing import as_constant
from crosstie.plugins.torch.steps import Buffer

COMPARED_WHOLE = 4096
"""Up to so many bytes, all of a weight is compared on each call."""
BYTES_SAMPLED = 64
CHANGES_IN_A_ROW = 3
"""After so many calls with a change before each, the weights that changed are passed as inputs are."""
PROGRAMS_KEPT = 256

Result = TypeVar("Result")


def span(tensor: Any) -> tuple[int, int]:
    """The bytes of its storage that a tensor lies between."""
    start = tensor.storage_offset()
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return start * tensor.itemsize, (start + reach if tensor.numel() else start) * tensor.itemsize


def _addresses(tensors: Iterable[Any]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


def _versions(tensors: Iterable[Any]) -> list[int]:
    return [tensor._version for tensor in tensors]


def _read(samples: Sequence[Any]) -> bytes:
    joined = np.concatenate(samples) if isinstance(samples[0], np.ndarray) else torch.cat(samples).cpu().numpy()
    return bytes(joined.data)


class _HostSamples:
    def __init__(self, samples: Sequence[Any]) -> None:
        self._samples, self._seen = samples, _read(samples)

    def compare(self) -> Callable[[], bool]:
        return lambda: _read(self._samples) == self._seen


class _GpuSamples:
    """One CUDA graph compares them all, through an array that stretches from the first sample to the last."""

    def __init__(self, samples: Sequence[Any]) -> None:
        addresses = np.concatenate([each.data_ptr() + np.arange(len(each)) * each.stride(0) for each in samples])
        first, self._gpu = int(addresses.min()), samples[0].get_device()
        with torch.cuda.device(self._gpu), torch.inference_mode(False):
            memory = at_address(self._gpu, first, torch.uint8, (int(addresses.max()) - first + 1,), (1,))
            places = torch.from_numpy(addresses - first).cuda()
            seen, changed = memory.index_select(0, places), torch.zeros((), dtype=torch.bool).pin_memory()
            self._graph, self._answered, self._held = torch.cuda.CUDAGraph(), torch.cuda.Event(), (places, seen)
            with torch.cuda.stream(torch.cuda.Stream()):
                self._graph.capture_begin(capture_error_mode="thread_local")
                changed.copy_(memory.index_select(0, places).ne(seen).any(), non_blocking=True)
                self._graph.capture_end()
        self._changed = changed.numpy()

    def compare(self) -> Callable[[], bool]:
        """Start the comparison, and give the call that waits for its answer."""
        self._graph.replay()
        self._answered.record(current_stream(self._gpu))
        return self._unchanged

    def _unchanged(self) -> bool:
        self._answered.synchronize()
        return not self._changed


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
        self.holders: weakref.WeakSet[Instance] = weakref.WeakSet()
        self._expired = False

    @staticmethod
    def _stamp_of(tensor: Any) -> Any:
        return tensor.data_ptr(), tensor._version, tensor.shape, tensor.stride(), tensor.dtype

    def matches(self, tensor: Any) -> bool:
        return not self._expired and self._stamp == self._stamp_of(tensor) and self._seen == _read([self.sample])

    def expire(self) -> None:
        """It is out of date from now on, even if the tensor shows no change."""
        self._expired = True
        for instance in self.holders:
            instance.expired = True


_weights = WeakIdKeyDictionary()
"""Shared, so that all graphs of a model use the same constants."""


def _weight(tensor: Any) -> _Weight:
    weight: _Weight | None = _weights.get(tensor)
    if weight is None or not weight.matches(tensor):
        if weight:
            weight.expire()
        weight = _weights[tensor] = _Weight(tensor)
    return weight


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _expire_trained(groups: Sequence[Mapping[str, Any]]) -> None:
    for group in groups:
        for tensor in group["params"]:
            if tensor.requires_grad and (weight := _weights.get(tensor)):
                weight.expire()


def _after_a_step(optimiser: Any, args: Any, kwargs: Any) -> None:
    """A fused optimiser counts no versions, and may change so few rows of a table that the samples miss them."""
    # This would split a step that is being compiled, but PyTorch splits a fused one anyway.
    if not torch.compiler.is_compiling() or any(group.get("fused") for group in optimiser.param_groups):
        _expire_trained(optimiser.param_groups)


register_optimizer_step_post_hook(_after_a_step)


class _Comparison:
    """Of the samples of a model's weights with what they were."""

    def __init__(self, samples: Sequence[_HostSamples | _GpuSamples]) -> None:
        self._samples = samples
        self._answers: list[Callable[[], bool]] = []

    def start(self) -> None:
        self._answers = self._answers or [each.compare() for each in self._samples]

    def unchanged(self) -> bool:
        self.start()
        return all([answer() for answer in self._answers])


class Instance:
    """The constants of one instance of a model, with the programs that hold them."""

    def __init__(self, given: Mapping[Buffer, Any], fixed: Container[Buffer], make_program: Callable[..., Any]) -> None:
        tensors = {buffer: tensor for buffer, tensor in given.items() if buffer in fixed}
        self.weights = {buffer: _weight(tensor) for buffer, tensor in tensors.items()}
        self.changes, self.expired = 0, False
        for weight in self.weights.values():
            weight.holders.add(self)
        constants: dict[Buffer, Tensor] = {buffer: each.constant for buffer, each in self.weights.items()}
        self.program = functools.lru_cache(PROGRAMS_KEPT)(functools.partial(make_program, constants))
        self._is_fixed = [buffer in fixed for buffer in given]
        self._addresses, self._versions = _addresses(tensors.values()), _versions(tensors.values())
        by_device: dict[Any, list[Any]] = {}
        for sample in (each.sample for each in self.weights.values() if len(each.sample)):
            by_device.setdefault(sample.device, []).append(sample)
        self._samples = [(_HostSamples if at == "cpu" else _GpuSamples)(each) for at, each in by_device.items()]

    def compare(self, weights: Sequence[Any]) -> _Comparison | None:
        """None if a weight has plainly changed.

        A write through `.data` or numpy leaves no mark on a tensor, so samples of the bytes are compared too.
        """
        fixed = weights if len(weights) == len(self.weights) else [*itertools.compress(weights, self._is_fixed)]
        if self.expired or _addresses(fixed) != self._addresses or _versions(fixed) != self._versions:
            return None
        return _Comparison(self._samples)


class Instances:
    """PyTorch gives one graph the weights of every instance of a class. Each is kept while its weights live."""

    def __init__(self, buffers: Sequence[Buffer], make_program: Callable[..., Any]) -> None:
        self._buffers, self._make_program = buffers, make_program
        self._known: dict[tuple[int, ...], tuple[Instance, list[Any]]] = {}
        self._latest: Callable[[], Instance | None] = lambda: None

    def run(self, weights: Sequence[Any], work: Callable[..., Result], repeatable: bool) -> Result:
        """Work with the instance that has the weights as they are now.

        Work that is `repeatable` starts before that is sure. It is also given a call to make once it has been queued,
        so that a GPU compares the weights beside it.
        """
        old = self._latest()
        comparison = old.compare(weights) if old else None
        if not comparison:
            old, _ = self._known.get(tuple(map(id, weights)), (None, []))
            comparison = old.compare(weights) if old else None
        if old and comparison:
            self._latest = weakref.ref(old)
            try:
                early = [work(old, comparison.start)] if repeatable else []
            except Exception:
                early = []  # If the weights are as they were, it is raised again below.
            if comparison.unchanged():
                old.changes = 0
                return early[0] if early else work(old)
        return work(self._renewed(weights))

    def _renewed(self, weights: Sequence[Any]) -> Instance:
        key, given = tuple(map(id, weights)), dict(zip(self._buffers, weights, strict=True))
        old, watchers = self._known.get(key, (None, []))
        if old is None:
            # A tensor that was made in inference mode counts no versions, so it cannot be a constant.
            fixed = [buffer for buffer in self._buffers if not given[buffer].is_inference()]
            watchers = [weakref.ref(given[buffer], lambda _: self._known.pop(key, None)) for buffer in self._buffers]
        elif old.changes + 1 < CHANGES_IN_A_ROW:
            fixed = list(old.weights)
        else:
            fixed = [buffer for buffer, weight in old.weights.items() if weight.matches(given[buffer])]
        new = Instance(given, set(fixed), self._make_program)
        new.changes = old.changes + 1 if old else 0
        self._known[key] = new, watchers
        return new

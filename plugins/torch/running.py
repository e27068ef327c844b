"""Runs a recording as a series of programs, with PyTorch between them. Most models are one program."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch import crossing
from crosstie.plugins.torch.bridges import GpuBridge, bridge_to
from crosstie.plugins.torch.errors import leave_to_pytorch
from crosstie.plugins.torch.programs import Program
from crosstie.plugins.torch.sizes import Formula, Sizes, evaluated, leaves, nested, size
from crosstie.plugins.torch.steps import Buffer, Recording, Ref, Step
from crosstie.plugins.torch.weights import Instance, Instances, span


class _Tensors(dict[Any, Any]):
    """A call's tensors by their buffers. Inputs are looked up only when they are wanted, since most are weights."""

    def __init__(self, inputs: Sequence[Any], places: Mapping[Any, int]) -> None:
        self._inputs, self._places = inputs, places

    def __missing__(self, buffer: Buffer) -> Any:
        return self._inputs[self._places[buffer]]


class Runner:
    """`weights` are the places of the inputs that seldom change. With no device, it runs where the tensors are."""

    def __init__(self, recording: Recording, weights: Collection[int], device: ct.Device | None, strict: bool) -> None:
        self._recording, self._strict = recording, strict
        inputs, ours = recording.inputs, [step for step in recording.steps if step.operator]
        self._lacking = [step.lacking for step in recording.steps if step.lacking]
        self._symbols = [
            (at, each.symbol) for at, each in enumerate(inputs) if isinstance(each, Formula) and each.symbol
        ]
        used = dict.fromkeys(buffer for step in ours for buffer in (*step.reads, *step.makes))
        places = [buffer.layout.device for buffer in used]
        self._place = next((each for each in places if each.type == "cuda"), torch.device("cpu"))
        self._device = device or crossing.device_at(self._place)
        self._bridge = bridge_to(self._device, self._place)
        fixed = {
            at: inputs[at]
            for at in sorted(weights)
            if inputs[at] in used and inputs[at] not in recording.written_inputs
        }
        self._instances = Instances(list(fixed.values()), self._program)
        self._is_weight = [at in fixed for at in range(len(inputs))]
        self._input_places = {each: at for at, each in enumerate(inputs) if isinstance(each, Buffer)}
        # A GPU would stand idle while the host waits to hear that the weights are unchanged.
        harmless = len(ours) == len(recording.steps) and not recording.written_inputs
        self._starts_early = harmless and self._place.type == "cuda"

    def _program(self, constants: Mapping[Buffer, Tensor], start: int, sizes: Sizes) -> Program:
        compiled = functools.partial(ct.jit, device=self._device, strict=self._strict)
        return Program(self._recording, start, sizes, constants, compiled)

    def writes_shared_memory(self, *inputs: Any) -> bool:
        """Whether it would write an input that overlaps another. A recording takes all inputs to be apart."""
        if not (written := self._recording.written_inputs):
            return False
        pairs = zip(self._recording.inputs, inputs, strict=True)
        ranges = {buffer: _addresses(tensor) for buffer, tensor in pairs if isinstance(buffer, Buffer)}
        return any(
            other is not buffer and max(start, ranges[buffer][0]) < min(stop, ranges[buffer][1])
            for buffer in written
            for other, (start, stop) in ranges.items()
        )

    def __call__(self, *inputs: Any) -> list[Any]:
        leave_to_pytorch(self._lacking, self._strict)
        sizes: Sizes = tuple([(symbol, size(inputs[place])) for place, symbol in self._symbols])
        weights = [*itertools.compress(inputs, self._is_weight)]
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._instances.run(weights, functools.partial(self._steps, inputs, sizes), self._starts_early)

    def _steps(
        self, inputs: Sequence[Any], sizes: Sizes, instance: Instance, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        recording, tensors, at = self._recording, _Tensors(inputs, self._input_places), 0
        while at < len(recording.steps):
            if recording.steps[at].operator:
                at = self._run(instance.program(at, sizes), tensors, meanwhile)
            if at < len(recording.steps):
                sizes = _in_pytorch(recording.steps[at], tensors, sizes)
                at += 1
                for spent in [each for each in tensors if recording.last_read.get(each, -1) < at]:
                    del tensors[spent]
        return [_value(tensors, sizes, each) for each in recording.outputs]

    def _run(self, program: Program, tensors: dict[Any, Any], meanwhile: Callable[[], None]) -> int:
        """Run a program on the tensors, and give the step at which it stopped."""
        arrays = self._bridge.take([tensors[buffer] for buffer in program.takes])
        try:
            results, check = program.start(arrays, checks_first=isinstance(self._bridge, GpuBridge))
            meanwhile()
        finally:
            self._bridge.finish()
        if program.lacking:
            leave_to_pytorch([program.lacking], self._strict)
        given = self._bridge.give(results)
        check()
        for (buffer, layout), tensor in zip(program.gives, given, strict=True):
            if not (buffer.is_input or buffer in tensors):
                tensors[buffer] = crossing.in_layout(tensor, layout)
            elif tensor is not None:
                tensors[buffer].permute(layout.order).copy_(tensor)
        return program.stop


def _addresses(tensor: Any) -> tuple[int, int]:
    start, stop = span(tensor)
    return tensor.data_ptr(), tensor.data_ptr() + stop - start


def _value(tensors: Mapping[Any, Any], sizes: Sizes, value: Any) -> Any:
    if not isinstance(value, Ref):
        return evaluated(value, sizes)
    tensor, number = tensors[value.buffer], functools.partial(evaluated, sizes=sizes)
    for view in value.views:
        args, kwargs = nested(number, [view.args, view.kwargs]) if sizes else (view.args, view.kwargs)
        tensor = view.op(tensor, *args, **kwargs)
    return tensor


def _in_pytorch(step: Step, tensors: dict[Any, Any], sizes: Sizes) -> Sizes:
    """Run a step, and give the sizes with those that its results settle."""
    args, kwargs = nested(functools.partial(_value, tensors, sizes), [step.args, step.kwargs])
    if isinstance(step.op, torch._ops.HigherOrderOperator):
        args = [tuple(each) if isinstance(each, list) else each for each in args]
    results = list(zip(step.results, leaves(step.op(*args, **kwargs)), strict=True))
    known = dict(sizes)
    for recorded, result in results:
        is_tensor = isinstance(recorded, Buffer) and result is not None
        numbers = zip(recorded.layout.shape, result.shape, strict=False) if is_tensor else [(recorded, result)]
        for formula, number in numbers:
            if isinstance(formula, Formula) and formula.symbol:
                known.setdefault(formula.symbol, size(number))
    sizes = tuple(known.items())
    for recorded, result in results:
        if isinstance(recorded, Buffer):
            layout = recorded.layout.at(sizes)
            # Some ops give nothing, or other shapes than their fakes, in results that only their gradients read.
            as_recorded = result is not None and result.shape == layout.shape
            tensors[recorded] = crossing.laid_out(result, layout) if as_recorded else result
    return sizes

"""One step with an input that varies, and the table of the rules that run such steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.graphs import Run, Step
from crosstie.plugins.onnx.padding.varying import (
    Members,
    Padded,
    Shape,
    joined,
    on_a_device,
    on_the_host,
    only_if,
    shape_of,
)
from crosstie.plugins.onnx.table import Takes
from crosstie.plugins.onnx.values import Value


@dataclass(frozen=True)
class Call:
    step: Step
    inputs: Sequence[Value]
    members: Members
    run: Run

    def operands(self) -> list[Value]:
        """The inputs as the program holds them. Those that the operator reads in Python are the longest member's."""
        assert self.step.operator
        ways = self.step.operator.takes(len(self.inputs)) or []
        return [
            self.members.known(value)[0] if way is Takes.KNOWN else self.members.array(value)
            for way, value in zip(ways, self.inputs, strict=True)
        ]

    def tensor(self, value: Value) -> Tensor:
        tensor: Tensor = values.to_tensor(self.members.array(value))
        return tensor

    def apply(self, *changed: Value) -> list[Tensor]:
        """The step's results, with these in place of its first operands."""
        results = self.step.apply([*changed, *self.operands()[len(changed) :]], {}, self.run)
        return list(map(values.to_tensor, results))

    def giving(self, *shapes: Shape) -> list[Value]:
        """The results of a step that keeps the padding as it should be by itself."""
        return [on_a_device(*each) for each in zip(self.apply(), shapes, strict=False)]

    def by_the_host(self) -> list[Value] | None:
        """The results of the step, done for each member in turn. None if that takes a device."""
        if self.step.takes_tensors or any(isinstance(each, Padded | Tensor) for each in self.inputs):
            return None
        results = []
        for operands in zip(*map(self.members.known, self.inputs), strict=True):
            results.append(self.step.apply(list(operands), {}, self.run))
            if not all(map(_is_small, results[-1])):
                return None
        return [on_the_host(each) for each in zip(*results, strict=True)]

    def rehearsed(self) -> list[tuple[Any, ...]]:
        """For each output, what each member gets from a first operand that has only a shape."""
        first, *rest = self.inputs
        only_if(not isinstance(first, list), "a sequence is not padded")
        blanks = [np.broadcast_to(False, each) for each in self.members.shapes(shape_of(first))]
        operands = zip(blanks, *map(self.members.known, rest), strict=True)
        return list(zip(*(self.step.apply(list(each), {}, self.run) for each in operands), strict=True))

    def rehearsed_shapes(self) -> list[Shape]:
        return [joined([each.shape for each in output]) for output in self.rehearsed()]


def _is_small(result: Value) -> bool:
    return isinstance(result, np.ndarray | np.generic) and result.size <= values.HOST_ELEMENTS


Rule = Callable[..., list[Value]]
"""Takes the call, and then its operator's inputs and attributes. It lists the results."""
RULES: dict[str, Rule] = {}


def rule(ops: str) -> Callable[[Rule], Rule]:
    """Enter a rule for these op types and idioms, which spaces divide."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return enter

"""A graph as steps that can be run, and how one step runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from onnx import TensorProto, TypeProto

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import halves, values
from crosstie.plugins.onnx.errors import InvalidInput, Unsupported
from crosstie.plugins.onnx.table import Operator, Takes
from crosstie.plugins.onnx.values import Value

Scope = Mapping[str, Value]


class NeedsTheHost(Exception):
    """A step cannot go into the program that is being traced. That program ends before it."""


class Run(Protocol):
    """What an operator may ask of the run that it is in."""

    tracing: bool

    def graph(self, graph: Graph, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        """The outputs of a subgraph."""

    def compute(self, function: Callable[..., Any], *arrays: Value) -> Any:
        """Between programs: call a function of arrays as a program of its own."""

    def on_device(self, value: Value) -> Value:
        """The value as one that may change without a new program."""

    def check(self, holds: Tensor, otherwise: str) -> None:
        """Fail the run unless this is true everywhere."""

    def seed(self, fixed: float | None) -> Tensor:
        """A new seed for random numbers. With `fixed`, a session's seeds are the same each time."""


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, as its operator gets it."""

    graph: Graph
    scope: Scope
    run: Run

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.run.graph(self.graph, inputs, self.scope)

    def nothing(self, output: int) -> Value:
        """An output stacked over no turns at all."""
        declared = self.graph.declared[output].tensor_type
        shape = [0, *(each.dim_value for each in declared.shape.dim)]
        return ct.constant(np.zeros(shape), values.dtype_for(declared.elem_type or TensorProto.FLOAT))


@dataclass(frozen=True, eq=False)
class Step:
    title: str
    inputs: tuple[str, ...]
    """An empty name is an input that is left out."""
    outputs: tuple[str, ...]
    operator: Operator | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    body: Callable[[Sequence[Value]], Graph] | None = None
    """Gives the function that defines the op for these inputs."""
    captured: tuple[str, ...] = ()
    """What its subgraphs read of the values around them."""
    numbers: dict[str, float] = field(default_factory=dict)
    """The input that its operator takes as a number."""
    op: str = ""
    """The type of the node that its operator runs, or the name of an idiom."""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(filter(None, self.inputs + self.captured))

    @cached_property
    def _places(self) -> list[list[int]]:
        """Of the inputs that its operator takes as tensors, as known values, and as either."""
        takes = (self.operator and self.operator.takes(len(self.inputs))) or []
        ways = Takes.TENSOR, Takes.KNOWN, Takes.ARRAY
        return [[at for at, each in enumerate(takes) if each is way] for way in ways]

    @cached_property
    def takes_tensors(self) -> bool:
        """Whether it always leaves its work to a device."""
        tensors, _, _ = self._places
        return bool(tensors)

    @cached_property
    def known(self) -> list[str]:
        """The inputs whose values the host needs."""
        _, known, _ = self._places
        return [self.inputs[at] for at in known if self.inputs[at]]

    def __call__(self, scope: Scope, run: Run) -> dict[str, Value]:
        results = self.apply(self.operands(scope), scope, run)
        return dict(zip(self.outputs, map(_as_value, results), strict=False))

    def operands(self, scope: Scope) -> list[Value]:
        return [self.numbers.get(name, scope[name]) if name else None for name in self.inputs]

    def apply(self, inputs: list[Value], scope: Scope, run: Run) -> tuple[Value, ...]:
        try:
            results = self._by_operator(self.operator, inputs, scope, run) if self.operator else NotImplemented
            if results is NotImplemented:
                assert self.body is not None
                results = tuple(run.graph(self.body(inputs), inputs, {}))
        except Unsupported as error:
            raise Unsupported(f"{self.title}: {error}") from None
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise InvalidInput(f"{self.title} cannot take {', '.join(map(_described, inputs))}: {error}") from error
        results = results if isinstance(results, tuple) else (results,)
        if missing := next(filter(None, self.outputs[len(results) :]), None):
            raise Unsupported(f"{self.title}: its output {missing!r} is not supported")
        return tuple(results)

    def _by_operator(self, operator: Operator, inputs: list[Value], scope: Scope, run: Run) -> Any:
        if operator.between_programs and run.tracing:
            raise NeedsTheHost
        wide = halves.stays_wide(self.op, inputs)
        operands = list(inputs if self.op in halves.CASTS else map(halves.widened if wide else halves.rounded, inputs))
        on_host, (tensors, known, either) = True, self._places
        for at in either:
            on_host = on_host and not isinstance(inputs[at], Tensor)
        for at in tensors if on_host else tensors + either:
            operands[at] = values.to_tensor(operands[at])
        for at in known:
            operands[at] = _known(operands[at], run)
        given, attributes = {"xp": np if on_host else ct, "outputs": len(self.outputs), "run": run}, {}
        for name in operator.given:
            attributes[name] = given[name]
        for name, value in self.attributes.items():
            attributes[name] = Subgraph(value, scope, run) if isinstance(value, Graph) else value
        results = operator.function(*operands, **attributes)
        if inputs and isinstance(inputs[0], values.Narrow) and not operator.converts:
            return _of_type(results, inputs[0])
        return halves.marked(self.op, results) if wide else results


def _known(value: Value, run: Run) -> Value:
    if not isinstance(value, Tensor):
        return value
    if run.tracing and not value.view.storage.constant:
        raise NeedsTheHost
    return values.to_numpy(value)


def _of_type(result: Any, source: values.Narrow) -> Any:
    """An op that takes a narrow type and does not convert it only moves its elements."""
    if isinstance(result, tuple):
        return tuple(_of_type(each, source) for each in result)
    return (
        values.as_type(result, source.code) if isinstance(result, Tensor) and result.dtype is source.dtype else result
    )


def _as_value(result: Any) -> Value:
    if isinstance(result, np.generic):
        return np.asarray(result)
    if isinstance(result, np.ndarray) and result.size > values.HOST_ELEMENTS:
        return values.to_tensor(result)
    return result


def _described(value: Value) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{values.type_name(values.code_of(value))}{list(value.shape)}"
    if isinstance(value, float):
        return str(value)
    return "nothing" if value is None else f"a sequence of {len(value)}"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    constants: dict[str, Value]
    captured: tuple[str, ...] = ()
    """What it reads of the graphs around it."""
    declared: tuple[TypeProto, ...] = ()
    """The types of a subgraph's outputs."""

    def giving(self, outputs: Sequence[str]) -> Graph:
        """Only the steps that these outputs need."""
        needed, kept = set(outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                kept.append(step)
                needed.update(step.reads)
        return Graph(self.inputs, tuple(outputs), tuple(reversed(kept)), self.constants, self.captured)

    @cached_property
    def last_read(self) -> dict[str, int]:
        """For each value, the last step that reads it. An output is read after them all."""
        reads = {name: at for at, step in enumerate(self.steps) for name in step.reads}
        return reads | dict.fromkeys(self.outputs, len(self.steps))

"""Finds the functions that exporters spell out in several nodes, and makes each one step.

This is done once, when the model is opened, which spares the planner from joining those nodes for every new shape.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.graphs import Graph, Step
from crosstie.plugins.onnx.table import Operator
from crosstie.plugins.onnx.values import Value

Pattern: TypeAlias = str | float | tuple[Any, ...]
"""A name for any value, a number that the model fixes, or an op type followed by the patterns of its inputs."""

_COMMUTATIVE = ("Add", "Mul")
_ATTRIBUTES = {
    "ReduceMean": ({"axes": [-1]}, {"axes": [-1], "keepdims": 1}),
    "Softmax": ({"axis": -1},),
    "Gather": ({}, {"axis": 0}),
    "Unsqueeze": ({}, {"axes": [0]}),
}
"""What an op in a pattern must have. The others have none."""


def _layer_norm(x: Tensor, epsilon: Value, scale: Tensor, bias: Tensor) -> Value:
    is_number = isinstance(epsilon, np.ndarray) and not epsilon.ndim
    if not (is_number and x.dtype is ct.f32 and x.ndim and scale.shape == bias.shape == x.shape[-1:]):
        return NotImplemented
    return ct.layer_norm(x, scale, bias, eps=float(epsilon))


def _gelu(x: Tensor) -> Value:
    return ct.gelu(x) if x.dtype is ct.f32 else NotImplemented


def _guarded_attention(scores: Tensor, values: Tensor) -> Value:
    """Weights that are NaN count as 0. Seeing to that after the product leaves attention that a device can fuse.

    A softmax makes a whole row NaN or none of it, and zeros times the values are 0 unless one of those is not finite.
    """
    if not (scores.dtype is values.dtype is ct.f32 and scores.ndim > 1 and values.ndim > 1):
        return NotImplemented
    mixed = ct.softmax(scores) @ values
    return ct.where(ct.isnan(mixed), ct.sum(values - values, -2, keepdims=True), mixed)


def _length(x: Value, axis: Value, new_axes: Value = None) -> Value:
    """One length of x, as a part of a new shape."""
    at_the_front = new_axes is None or (isinstance(new_axes, np.ndarray) and new_axes.tolist() == [0])
    if not (at_the_front and isinstance(axis, np.ndarray) and not axis.ndim):
        return NotImplemented
    return np.array([x.shape[axis]], np.int64)


_LENGTH = ("Gather", ("Shape", "x"), "axis")
_WEIGHTS = ("Softmax", "scores")
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_SPREAD = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon"))
_ONE_PLUS_ERF = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)


class _Idiom(NamedTuple):
    name: str
    pattern: Pattern
    inputs: Sequence[str]
    function: Callable[..., Value]
    """Where it gives NotImplemented, the nodes run as they are written."""


_NORMED = ("Add", ("Mul", ("Div", _CENTRED, _SPREAD), "scale"), "bias")
_GUARDED = ("MatMul", ("Where", ("IsNaN", _WEIGHTS), 0.0, _WEIGHTS), "v")
_IDIOMS = (
    _Idiom("layer_norm", _NORMED, ["x", "epsilon", "scale", "bias"], _layer_norm),
    _Idiom("gelu", ("Mul", ("Mul", "x", _ONE_PLUS_ERF), 0.5), ["x"], _gelu),
    _Idiom("gelu", ("Mul", ("Mul", "x", 0.5), _ONE_PLUS_ERF), ["x"], _gelu),
    _Idiom("guarded_attention", _GUARDED, ["scores", "v"], _guarded_attention),
    _Idiom("length", ("Unsqueeze", _LENGTH), ["x", "axis"], _length),
    _Idiom("length", ("Unsqueeze", _LENGTH, "new_axes"), ["x", "axis", "new_axes"], _length),
)


class _Match(NamedTuple):
    names: Mapping[str, str]
    """For each name in the pattern, the graph's."""
    steps: frozenset[Step]


def _is_like(step: Step, pattern: tuple[Any, ...]) -> bool:
    same_op = step.op == pattern[0] and len(step.inputs) == len(pattern) - 1
    return same_op and step.attributes in _ATTRIBUTES.get(step.op, ({},))


@dataclass(frozen=True)
class _Finder:
    makers: Mapping[str, Step]
    numbers: Mapping[str, float]

    def matches(self, pattern: Pattern, value: str, found: _Match) -> Iterator[_Match]:
        """Each way to extend what is found, so that the pattern stands for the value."""
        if isinstance(pattern, str):
            if found.names.get(pattern, value) == value:
                yield found._replace(names={**found.names, pattern: value})
        elif isinstance(pattern, float):
            if self.numbers.get(value) == float(np.float32(pattern)):
                yield found
        elif (step := self.makers.get(value)) and _is_like(step, pattern):
            for inputs in (step.inputs, step.inputs[::-1]) if step.op in _COMMUTATIVE else (step.inputs,):
                yield from self._all(pattern[1:], inputs, found._replace(steps=found.steps | {step}))

    def _all(self, patterns: Sequence[Pattern], values: Sequence[str], found: _Match) -> Iterator[_Match]:
        if not patterns:
            yield found
            return
        for further in self.matches(patterns[0], values[0], found):
            yield from self._all(patterns[1:], values[1:], further)


def _numbers(graph: Graph) -> dict[str, float]:
    fixed = ((name, value) for name, value in graph.constants.items() if name not in graph.inputs)
    return {name: float(x) for name, x in fixed if isinstance(x, np.ndarray) and not x.ndim and x.dtype.kind in "fi"}


def _as_one(idiom: _Idiom, inputs: tuple[str, ...], steps: Sequence[Step], graph: Graph) -> Step:
    constants = {name: graph.constants[name] for step in steps for name in step.reads if name in graph.constants}
    written = Graph(inputs, steps[-1].outputs, tuple(steps), constants)
    operator = Operator(idiom.function)
    return Step(steps[-1].title, inputs, written.outputs, operator, body=lambda values: written, op=idiom.name)


def with_idioms(graph: Graph) -> Graph:
    makers = {step.outputs[0]: step for step in graph.steps if step.operator and len(step.outputs) == 1}
    finder = _Finder(makers, _numbers(graph))
    reads = Counter([*(name for step in graph.steps for name in step.reads), *graph.outputs])
    places = {step: at for at, step in enumerate(graph.steps)}
    kept = {step: step for step in graph.steps}
    for name, idiom in ((name, idiom) for name in list(makers) for idiom in _IDIOMS):
        for found in finder.matches(idiom.pattern, name, _Match({}, frozenset())):
            *inner, last = steps = sorted(found.steps, key=places.__getitem__)
            inputs, own_reads = tuple(map(found.names.__getitem__, idiom.inputs)), Counter[str]()
            own_reads.update(each for step in steps for each in step.reads if each not in inputs)
            if all(reads[each] == own_reads[each] for step in inner for each in step.outputs):
                kept[last] = _as_one(idiom, inputs, steps, graph)
                del makers[name]
                for step in inner:
                    del kept[step], makers[step.outputs[0]]
                break
    return replace(graph, steps=tuple(kept.values()))

"""Finds the family of a run's inputs, and runs that family's program."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import cachetools
import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import halves, values
from crosstie.plugins.onnx.graphs import Graph, Scope, Step
from crosstie.plugins.onnx.padding import computing, moving  # noqa: F401  (they fill the table of rules)
from crosstie.plugins.onnx.padding.calls import RULES, Call
from crosstie.plugins.onnx.padding.varying import (
    CannotPad,
    Listed,
    Members,
    Padded,
    Shape,
    longest,
    on_a_device,
    only_if,
    padded_to,
    true_part,
)
from crosstie.plugins.onnx.running import Runner, Tracing, apart, starting
from crosstie.plugins.onnx.values import Value

Shapes = Mapping[str, tuple[int, ...]]
Axis = tuple[str, int]
_SHAPES_KEPT = 4096
_STEPS = {8: 2, 16: 4, 128: 8, math.inf: 16}
"""Up to each length, how many lengths a family has."""


class _Member(NamedTuple):
    family: tuple[tuple[str, Shape], ...]
    """The name and shape of each input."""
    family_size: int
    number: int
    """It is shorter than the longest by so much."""


def _changes(before: Shapes, now: Shapes) -> dict[Axis, int]:
    """A first axis is left out. It is usually a batch, whose padding would cost too much."""
    return {
        (name, axis): length - before[name][axis]
        for name, shape in now.items()
        for axis, length in enumerate(shape)
        if axis and len(before.get(name, ())) == len(shape) and length != before[name][axis]
    }


def _member(shapes: Shapes, axes: list[Axis]) -> _Member | None:
    """Of the family in which these axes vary together. None if there is no such family."""
    lengths = [shapes[name][axis] for name, axis in axes if axis < len(shapes.get(name, ()))]
    # An axis of one broadcasts and can be squeezed, so a model may treat it in another way.
    if len(lengths) < len(axes) or min(lengths, default=0) < 2:
        return None
    step = next(step for limit, step in _STEPS.items() if lengths[0] <= limit)
    padding = -lengths[0] % step
    count = min(step, min(lengths) + padding - 1)  # The shortest member stops at a length of two.
    if count == 1:
        return None
    family = {name: list[Any](shape) for name, shape in shapes.items()}
    for (name, axis), length in zip(axes, lengths, strict=True):
        family[name][axis] = tuple(length + padding - number for number in range(count))
    return _Member(tuple((name, tuple(shape)) for name, shape in family.items()), count, padding)


def _traced(step: Step, scope: Scope, members: Members, run: Tracing) -> dict[str, Value]:
    if not any(isinstance(scope[name], Listed | Padded) for name in step.reads):
        return step(scope, run)
    only_if(step.operator and not step.captured, f"{step.title} is a function or has a subgraph")
    call = Call(step, step.operands(scope), members, run)
    results = call.by_the_host()
    if results is None:
        only_if(step.op in RULES, f"{step.title} has no rule")
        results = RULES[step.op](call, *call.inputs, **step.attributes)
    only_if(not any(step.outputs[len(results) :]), f"{step.title} has an output with no rule")
    return dict(zip(step.outputs, results, strict=False))


class _WithoutSeeds(Tracing):
    """A run that turns out to need its own program must not have used up a seed."""

    def __init__(self) -> None:
        super().__init__(draws=ct.zeros(2, ct.i64))

    def seed(self, fixed: float | None) -> Tensor:
        raise CannotPad("it draws random numbers")


class _Program:
    """The whole graph, for all the members of a family."""

    def __init__(self, graph: Graph, member: _Member, runner: Runner) -> None:
        self._graph, self._shapes, self._count, self._runner = graph, dict(member.family), member.family_size, runner
        self._jitted = runner.compiled(self._trace)
        self._results: dict[str, Value] = {}
        self.refusal = ""
        """Why the family cannot be padded, once that is known."""

    def _trace(self, arrays: Scope, which: Tensor) -> tuple[Scope, Tensor | None]:
        graph, members, run = self._graph, Members(self._count, which), _WithoutSeeds()
        given = {name: on_a_device(array, self._shapes[name]) for name, array in arrays.items()}
        scope = graph.constants | starting(graph, (), {}) | given
        for step in graph.steps:
            scope |= _traced(step, scope, members, run)
        self._results = {name: scope[name] for name in graph.outputs}
        outputs = {name: members.array(each) for name, each in self._results.items() if not isinstance(each, Listed)}
        computed, _ = apart({name: halves.rounded(each) for name, each in outputs.items()})
        return computed, ct.stack([holds for holds, _ in run.checks]) if run.checks else None

    def __call__(self, feed: Mapping[str, NDArray[Any]], member: int) -> list[Value] | None:
        if self.refusal:
            return None
        try:
            arrays = {name: self._runner.on_device(padded_to(feed[name], longest(self._shapes[name]))) for name in feed}
            computed, checks = self._jitted(arrays, np.array(member, np.int32))
        except Exception as error:
            # The cause may be another member, or a device that lacks the ops or the memory that padding takes. If it is
            # this run, its own program will say so.
            self.refusal = repr(error)
            return None
        if checks is not None and not all(checks.tolist()):
            return None
        self._runner.draws()  # The seeds of later runs depend on how many came before.
        return [_output(self._results[name], computed.get(name), member) for name in self._graph.outputs]


def _output(traced: Value, computed: Value, member: int) -> Value:
    if isinstance(traced, Listed):
        return traced.arrays[member]
    if isinstance(traced, Padded):
        return true_part(values.to_numpy(traced.array if computed is None else computed), traced.shape, member)
    return traced if computed is None else computed


class PaddingRunner:
    """It learns which axes vary from one run to the next, so a session that has one set of shapes never pads."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._last: Shapes = {}
        self._axes: list[Axis] = []
        self._members: cachetools.LRUCache[Any, _Member | None] = cachetools.LRUCache(_SHAPES_KEPT)
        """Shapes keep the program that they first had, so that a repeated run gives the same bits."""
        self._lock = threading.Lock()

    def _member_for(self, shapes: Shapes) -> _Member | None:
        key = tuple(shapes.items())
        with self._lock:
            if key not in self._members:
                if changes := _changes(self._last, shapes):
                    self._axes = list(changes) if len(set(changes.values())) == 1 else []
                self._members[key] = _member(shapes, self._axes)
            self._last = shapes
            return self._members[key]

    @np.errstate(all="ignore")
    def outputs(self, graph: Graph, feed: Scope) -> list[Value] | None:
        """None if the run needs a program of its own."""
        if not graph.steps or not all(isinstance(each, np.ndarray) for each in feed.values()):
            return None
        feed = dict(sorted(feed.items()))
        member = self._member_for({name: each.shape for name, each in feed.items()})
        if member is None:
            return None
        program: _Program = self._runner.remembered(
            (graph, member.family), lambda: _Program(graph, member, self._runner)
        )
        return program(feed, member.number)

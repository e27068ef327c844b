"""Runs a graph as a series of compiled programs, with the host between them.

A program takes as many steps as can be traced. It ends where the host needs a value that a device computes: a shape,
a condition, or the count of what is not zero. Most models are one program.
"""

from __future__ import annotations

import itertools
import secrets
import threading
import zlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import halves, values
from crosstie.plugins.onnx.errors import InvalidInput
from crosstie.plugins.onnx.graphs import Graph, NeedsTheHost, Scope
from crosstie.plugins.onnx.values import Value

PROGRAMS_KEPT = 512
"""For one session. There is one for each stretch of steps and each set of shapes."""


def starting(graph: Graph, inputs: Sequence[Value], scope: Scope) -> dict[str, Value]:
    """An input that is left out has its initializer, or else nothing."""
    unset = {name: None for name in graph.inputs if name not in graph.constants}
    return (
        {"": None}
        | {name: scope[name] for name in graph.captured}
        | unset
        | dict(zip(graph.inputs, inputs, strict=False))
    )


def _key(value: Value) -> Any:
    """All that a trace may depend on."""
    if isinstance(value, Tensor):
        return (type(value), value.dtype, value.shape) if value.device else value.view
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return None if value is None else tuple(map(_key, value))


def apart(scope: Scope) -> tuple[dict[str, Value], dict[str, Value]]:
    """The values that a device holds or computes, and the others."""
    fixed = {name: value for name, value in scope.items() if _is_fixed(value)}
    return {name: values.to_tensor(value) for name, value in scope.items() if name not in fixed}, fixed


def _is_fixed(value: Value) -> bool:
    return bool(value.view.storage.constant) if isinstance(value, Tensor) else not isinstance(value, list)


class Tracing:
    """The run, as operators see it inside one program."""

    tracing = True

    def __init__(self, draws: Tensor) -> None:
        self.checks: list[tuple[Tensor, str]] = []
        self._draws, self._streams = draws, itertools.count()

    def graph(self, graph: Graph, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        inner = graph.constants | starting(graph, inputs, scope)
        for step in graph.steps:
            inner |= step(inner, self)
        return [inner.get(name) for name in graph.outputs]

    def compute(self, function: Callable[..., Any], *arrays: Value) -> Any:
        return function(*map(values.to_tensor, arrays))

    def on_device(self, value: Value) -> Value:
        return values.to_tensor(value)

    def check(self, holds: Tensor, otherwise: str) -> None:
        self.checks.append((ct.all(holds), otherwise))

    def seed(self, fixed: float | None) -> Tensor:
        start = self._draws[0] if fixed is None else zlib.crc32(repr(fixed).encode())
        return ((start + ct.constant(next(self._streams), ct.i64)) << 32) + self._draws[1]


class _Program:
    """The steps from `start` that can be traced, for values of certain shapes."""

    def __init__(self, graph: Graph, start: int, fixed: Scope, compiled: Callable[..., ct.Jitted]) -> None:
        self._graph, self._start, self._fixed = graph, start, fixed
        self.stop = start
        self.known: dict[str, Value] = {}
        """What it makes that depends on shapes alone."""
        self.failures: list[str] = []
        self.jitted = compiled(self._trace)

    def _trace(self, arrays: Scope, draws: Any) -> tuple[dict[str, Value], Tensor | None]:
        graph, run, made = self._graph, Tracing(draws.astype(ct.i64)), dict[str, Value]()
        scope, stop = graph.constants | {**self._fixed, **arrays}, self._start
        for step in graph.steps[self._start :]:
            checked = len(run.checks)
            try:
                results = step(scope, run)
            except NeedsTheHost:
                del run.checks[checked:]
                break
            scope |= results
            made |= results
            stop += 1
        made |= {name: halves.rounded(made[name]) for name in graph.outputs if name in made}
        computed, self.known = apart(
            {name: each for name, each in made.items() if graph.last_read.get(name, -1) >= stop}
        )
        self.stop, self.failures = stop, [message for _, message in run.checks]
        return computed, ct.stack([holds for holds, _ in run.checks]) if run.checks else None


class Runner:
    """The run, as operators see it between programs. `options` are those of `ct.jit`."""

    tracing = False

    def __init__(self, devices: Sequence[ct.Device], options: Mapping[str, Any]) -> None:
        self._devices, self._options = devices, options
        self._kept: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(PROGRAMS_KEPT)
        self._lock = threading.Lock()
        self._entropy, self._calls = secrets.randbits(31), itertools.count()
        self.watch: Callable[[ct.Plan], None] | None = None
        """Is shown the plan of each program before that runs."""

    def compiled(self, function: Callable[..., Any]) -> ct.Jitted:
        return ct.jit(function, self._devices, **self._options)

    def remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]

    def run(self, graph: Graph, feed: Scope) -> list[Value]:
        return self._outputs(graph, {name: self.on_device(value) for name, value in feed.items()})

    def graph(self, graph: Graph, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        return self._outputs(graph, starting(graph, inputs, scope))

    @np.errstate(all="ignore")
    def _outputs(self, graph: Graph, given: Scope) -> list[Value]:
        live, at = dict(given), 0
        scope = ChainMap(live, graph.constants)
        while (at := self._advance(graph, at, live)) < len(graph.steps):
            step = graph.steps[at]
            unread = [name for name in step.known if not _is_fixed(scope[name])]
            if unread and step.operator and not step.operator.between_programs:
                live |= {name: values.to_numpy(live[name]) for name in unread}
            else:
                live |= step(scope, self)
                at += 1
        return [scope.get(name) for name in graph.outputs]

    def _advance(self, graph: Graph, start: int, live: dict[str, Value]) -> int:
        """Run one program on the live values, and give the step at which it stopped."""
        for name in [name for name in live if graph.last_read.get(name, -1) < start]:
            del live[name]
        first = graph.steps[start].operator if start < len(graph.steps) else None
        if start == len(graph.steps) or (first and first.between_programs):
            return start
        arrays, fixed = apart(live)
        key = (graph, start, *live, *map(_key, live.values()))
        program: _Program = self.remembered(key, lambda: _Program(graph, start, fixed, self.compiled))
        draws = self.draws()
        if self.watch:
            self.watch(program.jitted.plan(arrays, draws))
        computed, checks = program.jitted(arrays, draws)
        if checks is not None and not all(held := checks.tolist()):
            raise InvalidInput(program.failures[held.index(False)])
        live |= computed | program.known
        return program.stop

    def compute(self, function: Callable[..., Any], *arrays: Value) -> Any:
        return self.remembered(function, lambda: self.compiled(function))(*map(self.on_device, arrays))

    def on_device(self, value: Value) -> Value:
        return values.to_tensor(value, self._devices[0])

    def check(self, holds: Tensor, otherwise: str) -> None:
        if not np.asarray(holds).all():
            raise InvalidInput(otherwise)

    def seed(self, fixed: float | None) -> Tensor:
        return Tracing(self.on_device(self.draws().astype(np.int64))).seed(fixed)

    def draws(self) -> NDArray[np.int32]:
        """What a program's seeds are made from: a number for the session, and one for the call."""
        return np.array([self._entropy, next(self._calls) % 2**31], np.int32)

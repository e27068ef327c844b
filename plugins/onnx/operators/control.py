"""Branches and loops. A loop's body is compiled once for each set of shapes, and the host runs its turns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import crosstie as ct
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import supported
from crosstie.plugins.onnx.graphs import Run, Subgraph
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, Value

_STACKED_AT_ONCE = 32


@operator("If")
def branch(condition: Known, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple((then_branch if condition.item() else else_branch)())


def _stacked(parts: Sequence[Value], run: Run) -> Value:
    """A few at a time, so that the programs serve any number of turns."""
    groups = [
        run.compute(ct.stack, list(parts[at : at + _STACKED_AT_ONCE])) for at in range(0, len(parts), _STACKED_AT_ONCE)
    ]
    return values.as_type(groups[0] if len(groups) == 1 else run.compute(ct.concat, groups), values.code_of(parts[0]))


@operator("Loop", between_programs=True, converts=True)
def loop(turns: Known | None, condition: Known | None, *carried: Value, run: Run, body: Subgraph) -> tuple[Value, ...]:
    state, going = list(map(run.on_device, carried)), np.array(True) if condition is None else condition
    collected: list[list[Value]] = [[] for _ in body.graph.outputs[1 + len(state) :]]
    for turn in itertools.count() if turns is None else range(turns.item()):
        if not going.item():
            break
        again, *results = body(run.on_device(np.array(turn, np.int64)), going, *state)
        # The standard lets a loop with no first condition ignore this one, but onnxscript writes `break` that way.
        going = np.asarray(again)
        state = list(map(run.on_device, results[: len(state)]))
        for parts, part in zip(collected, results[len(state) :], strict=True):
            parts.append(part)
    return *state, *(
        _stacked(parts, run) if parts else body.nothing(1 + len(state) + at) for at, parts in enumerate(collected)
    )


@operator("Scan", since=9, between_programs=True, converts=True)
def scan(
    *inputs: Value,
    run: Run,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    arrays = list(map(run.on_device, inputs))
    state, sources = arrays[:-num_scan_inputs], arrays[-num_scan_inputs:]
    ways: Any = itertools.zip_longest(sources, scan_input_axes, scan_input_directions, fillvalue=0)
    collected: list[list[Value]] = [[] for _ in body.graph.outputs[len(state) :]]
    for slices in zip(*(ct.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in ways), strict=True):
        results = body(*state, *slices)
        state = list(map(run.on_device, results[: len(state)]))
        for parts, part in zip(collected, results[len(state) :], strict=True):
            parts.append(part)
    stacks = [_stacked(parts, run) if parts else body.nothing(len(state) + at) for at, parts in enumerate(collected)]
    ways = itertools.zip_longest(stacks, scan_output_axes, scan_output_directions, fillvalue=0)
    return *state, *(ct.moveaxis(x[:: -1 if back else 1], 0, axis) for x, axis, back in ways)


@operator("Scan", until=8, between_programs=True, converts=True)
def batched_scan(
    lengths: Value | None,
    *inputs: Value,
    run: Run,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    supported(lengths is None, "sequence_lens")
    results = [
        scan(*one, run=run, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        for one in zip(*map(run.on_device, inputs), strict=True)
    ]
    return tuple(_stacked(parts, run) for parts in zip(*results, strict=True))

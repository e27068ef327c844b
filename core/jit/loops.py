"""`ct.loop`."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from crosstie.core.errors import TraceError, require
from crosstie.core.graph import Role, Storage, View
from crosstie.core.graph.dtypes import i32, u8
from crosstie.core.graph.loops import Loop
from crosstie.core.graph.nodes import next_serial
from crosstie.core.jit import trees
from crosstie.core.jit.eager import device_of
from crosstie.core.jit.options import jit
from crosstie.core.tracing.constants import as_tensor, constant
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import Trace, current_trace, tracing

Carry = TypeVar("Carry")


def loop(count: int, body: Callable[[Tensor, Carry], Carry], carry: Carry) -> Carry:
    """`for i in range(count): carry = body(i, carry)`, with the body traced and compiled once.

    `i` is an i32 array with no axes. `carry` is arrays in any nesting, or None, and keeps its shapes and types. The
    body may also read and write the arrays around it.

    >>> int(ct.loop(5, lambda i, total: total + i, 0))
    10
    """
    if not tracing():
        compiled = jit(lambda start: loop(count, body, start), device_of(trees.flatten(carry)[0]))
        result: Carry = compiled(carry)
        return result
    require(isinstance(count, numbers.Integral), f"a loop's count is a Python integer, not {count!r}")
    turns = operator.index(count)
    require(0 <= turns < 2**31, f"a loop's count is from 0 to 2**31 - 1, not {turns}")
    leaves, structure = trees.flatten(carry)
    carried = [type(each)(each.copy().view) for each in map(as_tensor, leaves)]
    counter, outer, first_inner = constant(0, i32).copy(), current_trace(), next_serial()
    with Trace(outer.invariant, outer.device).recording() as trace:
        values, returned = trees.flatten(body(counter.copy(), trees.unflatten(structure, carried)))
        require(returned == structure, "a loop's body must return its carry, nested as it was given")
        _carry_on(carried, [as_tensor(each) for each in values])
        counter += 1
    views = (view for node in trace.nodes for view in node.views if view.storage.role is not Role.CONSTANT)
    storages = dict.fromkeys(view.storage for view in views if view.storage.nbytes or view.storage.home)
    shared = [each for each in storages if each.role is not Role.TEMPORARY or each.serial < first_inner]
    written = {view.storage for node in trace.nodes for view in node.outputs}
    if turns:
        op = Loop(turns, tuple(trace.nodes), tuple(shared))
        outer.add(op, [*map(_all_of, shared)], [_all_of(each) for each in shared if each in written])
    result = trees.unflatten(structure, carried)
    return result


def _carry_on(carried: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    storages = {each.view.storage for each in carried}
    changed: list[tuple[Tensor, Any]] = []
    for old, new in zip(carried, values, strict=True):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TraceError(
                f"a carry keeps its type and shape, but {old.dtype} {old.shape} becomes {new.dtype} {new.shape}"
            )
        if new.view != old.view:
            # One carried value may be passed on as another, so it is read before any is written.
            changed.append((old, new.copy() if new.view.storage in storages else new))
    for old, new in changed:
        old[...] = new


def _all_of(storage: Storage) -> View:
    return View.dense(storage, (storage.nbytes,), u8)

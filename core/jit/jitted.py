"""A compiled function: traced once for each kind of arguments, and replayed."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from crosstie.core.errors import TraceError, require
from crosstie.core.graph import Graph, Role, Storage, View, dense_nbytes
from crosstie.core.jit import trees
from crosstie.core.planning.plan import Plan, Settings, make_plan
from crosstie.core.runtime.arrays import region_of
from crosstie.core.runtime.executor import Inputs, Program
from crosstie.core.tracing.constants import as_tensor, host_array
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import Trace, tracing

MAX_BINDINGS = 8
_OWN_KINDS = (np.ndarray, Tensor, int, float, np.generic)


@dataclass(eq=False)
class _Variant:
    """The function, traced for one signature."""

    plan: Plan
    stand_ins: list[Storage | None]
    """For each leaf of the arguments, the storage that took its place in the trace."""
    results: Any
    written: list[int]
    """The numpy arguments that it writes. Their new values follow its outputs."""
    programs: dict[tuple[int, ...], tuple[Program, list["weakref.ref[Storage]"]]] = field(default_factory=dict)
    """For each set of arrays, its program and the references that watch those arrays."""


class Pending:
    """A step that has been submitted."""

    def __init__(self, collect: Callable[[], Any]) -> None:
        self._collect: Callable[[], Any] | None = collect
        self._result: Any = None

    def result(self) -> Any:
        """Wait for the step, and give what the function returned, as numpy arrays."""
        if collect := self._collect:
            self._result, self._collect = collect(), None
        return self._result


class Jitted:
    def __init__(self, function: Callable[..., Any], settings: Settings, invariant: bool) -> None:
        require(callable(function), f"ct.jit takes a function first, not {function!r}; name a device with device=")
        functools.update_wrapper(self, function, updated=())
        self._function, self._settings, self._invariant = function, settings, invariant
        self._variants: dict[Any, _Variant] = {}
        self._captured: set[Storage] = set()
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run it. The results are arrays on the device."""
        if tracing():
            return self._function(*args, **kwargs)
        with self._lock:
            variant, program, leaves, inputs = self._bind(args, kwargs)
            return self._results(variant, leaves, program.call(inputs))

    def __get__(self, instance: object, owner: type | None = None) -> "Self | Callable[..., Any]":
        """As a method, it is traced once for each instance."""
        return self if instance is None else functools.partial(self, instance)

    def submit(self, *args: Any, **kwargs: Any) -> Pending:
        """Queue a run whose results go to the host. Numpy arguments may be changed as soon as it returns."""
        with self._lock:
            variant, program, leaves, inputs = self._bind(args, kwargs)
            outputs = program.submit(inputs)
        pending = Pending(lambda: self._results(variant, leaves, outputs()))
        if variant.written:
            pending.result()
        return pending

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Do all that a first call with these arguments would, short of running."""
        with self._lock:
            self._bind(args, kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do."""
        with self._lock:
            return self._variant(*_flatten(args, kwargs)).plan

    def _results(self, variant: _Variant, leaves: list[Any], outputs: Sequence[Any]) -> Any:
        returned = len(outputs) - len(variant.written)
        for leaf, value in zip(variant.written, outputs[returned:], strict=True):
            _write_back(leaves[leaf], np.asarray(value))
        return trees.unflatten(variant.results, outputs[:returned])

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Variant, Program, list[Any], Inputs]:
        leaves, structure = _flatten(args, kwargs)
        variant = self._variant(leaves, structure)
        for index in variant.written:
            others = (leaf for place, leaf in enumerate(leaves) if place != index and isinstance(leaf, np.ndarray))
            require(leaves[index].flags.writeable, "the function writes into a numpy argument that is read-only")
            require(
                not any(np.shares_memory(leaves[index], other) for other in others),
                "the function writes into a numpy argument that overlaps another; pass views of a ct.asarray instead",
            )
        inputs: dict[Storage, NDArray[Any]] = {}
        arrays: dict[Storage, Storage] = {}
        for leaf, stand_in in zip(leaves, variant.stand_ins, strict=True):
            if stand_in and isinstance(leaf, Tensor):
                arrays[stand_in] = leaf.view.storage
            elif stand_in:
                inputs[stand_in] = host_array(leaf)[0]
        return variant, _program(variant, arrays), leaves, inputs

    def _passed_by_place(self, leaf: Any) -> bool:
        """Whether another array could be given in its place. One that the function also closes over cannot."""
        return (
            isinstance(leaf, Tensor)
            and leaf.view.storage.role is Role.STATE
            and leaf.view.storage not in self._captured
        )

    def _signature(self, leaves: list[Any]) -> Iterator[Any]:
        seen: dict[Storage, int] = {}
        for leaf in leaves:
            if isinstance(leaf, np.ndarray):
                yield leaf.shape, leaf.dtype
            elif self._passed_by_place(leaf):
                storage = leaf.view.storage
                yield seen.setdefault(storage, len(seen)), storage.home, storage.nbytes, leaf.view[1:]
            else:
                yield (
                    leaf.view
                    if isinstance(leaf, Tensor)
                    else (type(leaf), repr(leaf) if isinstance(leaf, float) else leaf)
                )

    def _variant(self, leaves: list[Any], structure: Any) -> _Variant:
        key = (structure, *self._signature(leaves))
        try:
            variant = self._variants.get(key)
        except TypeError as error:
            raise TraceError(f"an argument that is not an array must be hashable: {error}") from None
        if variant is None:
            variant = self._trace(leaves, structure)
            if key != (structure, *self._signature(leaves)):
                return self._variant(leaves, structure)
            self._variants[key] = variant
        return variant

    def _trace(self, leaves: list[Any], structure: Any) -> _Variant:
        twins: dict[Storage, Storage] = {}
        views: dict[int, View] = {}
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray):
                dtype = host_array(leaf)[1]
                storage = Storage(dense_nbytes(leaf.shape, dtype), Role.INPUT, f"arg{index}")
                views[index] = View.dense(storage, leaf.shape, dtype)
            elif self._passed_by_place(leaf):
                twin = Storage(leaf.view.storage.nbytes, Role.STATE, f"arg{index}", home=leaf.device)
                views[index] = leaf.view._replace(storage=twins.setdefault(leaf.view.storage, twin))
        args, kwargs = trees.unflatten(structure, [Tensor(views[i]) if i in views else x for i, x in enumerate(leaves)])
        with Trace(self._invariant).recording() as trace:
            returned, results = trees.flatten(self._function(*args, **kwargs))
            changed = {view.storage for node in trace.nodes for view in node.outputs}
            written = [i for i, view in views.items() if view.storage.role is Role.INPUT and view.storage in changed]
            outputs: list[View] = []
            for view in [*(as_tensor(value).view for value in returned), *(views[index] for index in written)]:
                own = view.whole and view.storage.role is Role.TEMPORARY and view.storage in changed
                own = own and all(view.storage is not other.storage for other in outputs)
                outputs.append(view if own else Tensor(view).copy().view)
        known = changed | {view.storage for view in (*views.values(), *outputs)}
        for storage in {view.storage for node in trace.nodes for view in node.views}:
            if storage.role is Role.STATE and storage.buffers:
                self._captured.add(storage)
            elif storage.nbytes and storage.role is not Role.CONSTANT and storage not in known:
                raise TraceError("a tensor from another trace was used; return it from that function instead")
        plan = make_plan(Graph(tuple(trace.nodes), tuple(views.values()), tuple(outputs)), self._settings)
        return _Variant(plan, [views[i].storage if i in views else None for i in range(len(leaves))], results, written)


def _flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
    leaves, structure = trees.flatten((tuple(args), dict(kwargs)))
    return [leaf if isinstance(leaf, _OWN_KINDS) else _from_other_library(leaf) for leaf in leaves], structure


def _from_other_library(leaf: Any) -> Any:
    """As part of the signature, an array would keep the values that it had on the first call."""
    if not hasattr(type(leaf), "__array__"):
        return leaf
    try:
        return np.asarray(leaf)
    except (TypeError, RuntimeError) as error:
        raise TraceError(f"cannot read this {type(leaf).__name__} ({error}); ct.from_dlpack may share it") from None


def _write_back(argument: NDArray[Any], values: NDArray[Any]) -> None:
    """Cells that were not written keep the precision that float64 lost on its way to the device."""
    narrowed = argument.dtype.kind == "f" and argument.dtype.itemsize > values.dtype.itemsize
    changed = host_array(argument)[0].view(np.int32) != values.view(np.int32) if narrowed else True
    np.copyto(argument, values, "unsafe", changed)


def _program(variant: _Variant, arrays: Mapping[Storage, Storage]) -> Program:
    key = tuple(storage.serial for storage in arrays.values())
    for storage in arrays.values():
        region_of(storage)  # refuses an array that a failed step left half written
    entry = variant.programs.get(key)
    if entry is None:
        for stale in list(variant.programs)[: 1 - MAX_BINDINGS]:
            variant.programs.pop(stale, None)
        # A program holds its arguments' memory, so it must go when any of them does.
        forget = functools.partial(_forget, weakref.ref(variant), key)
        watchers = [weakref.ref(storage, forget) for storage in arrays.values()]
        entry = variant.programs[key] = Program(variant.plan, arrays), watchers
    return entry[0]


def _forget(reference: "weakref.ref[_Variant]", key: tuple[int, ...], gone: object) -> None:
    if variant := reference():
        variant.programs.pop(key, None)

"""Mutants of the backend that `crosstie new-backend` writes."""

import functools
import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.mutants.mutant import (
    OPS,
    Condition,
    Mutant,
    function_condition,
    limit,
    random_condition,
    reaching,
    value_fault,
)
from crosstie.backends import Buffer, dtypes
from crosstie.conformance.kit.command import write_package


def _written_device():
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, str(write_package("mutable", Path(folder)) / "src"))
        try:
            return type(importlib.import_module("crosstie_mutable")._devices()[0])
        finally:
            del sys.path[0]


class Scaffold(_written_device()):
    """A kernel's fault is a function of the good kernel, the node, its arrays, and what the binding remembers."""

    def __init__(self, mutant=None):
        super().__init__(0)
        self.mutant, self.freed = mutant, {}
        if mutant and not mutant.op:
            name, faulty = mutant.fault
            setattr(self, name, functools.partial(faulty, self, getattr(self, name)))

    def bind(self, node, partition):
        good = super().bind(node, partition)
        if not (self.mutant and self.mutant.touches(node)):
            return good
        arrays, memory = [partition.numpy(view) for view in node.views], {"partition": partition}
        kernel = sys.modules["crosstie_mutable.primitives"].PRIMITIVES[type(node.op)]

        def launch():
            with np.errstate(all="ignore"):
                self.mutant.fault(functools.partial(kernel, node), node, list(arrays), memory)

        return launch


def _output(node, arrays):
    return arrays[len(node.inputs)]


def _corner(array, end):
    return (*(slice(-1, None) if end else slice(1) for _ in array.shape), ...)


def _skips_the_last(run, node, arrays, memory):
    last = _output(node, arrays)[_corner(_output(node, arrays), True)]
    before = last.copy()
    run(*arrays)
    last[...] = before


def _spoils_the_first(run, node, arrays, memory):
    run(*arrays)
    first = _output(node, arrays)[_corner(_output(node, arrays), False)]
    first[...] = first == 0


def _drops_a_term(run, node, arrays, memory):
    if node.inputs:
        arrays[0] = arrays[0].copy()
        arrays[0][_corner(arrays[0], True)] = 0
    run(*arrays)


def _writes_past_the_end(run, node, arrays, memory):
    run(*arrays)
    view = node.outputs[0]
    buffer, start = memory["partition"].locate(view._replace(offset=view.span[1]))
    buffer.host[start : start + 4] = 0


def _clears_its_input(run, node, arrays, memory):
    run(*arrays)
    if node.inputs and arrays[0].flags.writeable:
        arrays[0][_corner(arrays[0], True)] = 0


def _keeps_its_first_input(run, node, arrays, memory):
    run(
        *(memory.setdefault(place, each.copy()) for place, each in enumerate(arrays[:1])), *arrays[1:]
    ) if node.inputs else run(*arrays)


def _fails_on_a_second_launch(run, node, arrays, memory):
    (_spoils_the_first if memory.get("launched") else lambda *_: run(*arrays))(run, node, arrays, memory)
    memory["launched"] = True


_WRONG_PLACES = {
    "the last output is not written": _skips_the_last,
    "the first output is wrong": _spoils_the_first,
    "the last element of its input is read as 0": _drops_a_term,
    "it writes past the end": _writes_past_the_end,
    "it clears an element of its input": _clears_its_input,
    "it keeps the input of its first launch": _keeps_its_first_input,
    "a second launch is wrong": _fails_on_a_second_launch,
}


def _reading(operand, change):
    """A fault that lets the kernel see other values in one input."""

    def fault(run, node, arrays, memory):
        if operand < len(node.inputs) and node.inputs[operand].dtype is not dtypes.bf16:
            arrays[operand] = np.asarray(change(arrays[operand])).astype(arrays[operand].dtype)
        run(*arrays)

    return fault


def _mishandled(kind, bound, x):
    if kind == "integer":
        return (x + int(bound)) % (2 * int(bound)) - int(bound) if x.dtype == np.int32 else x
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    if kind in ("nan", "inf"):
        return np.where(np.isnan(x), 0, x) if kind == "nan" else np.clip(x, -largest, largest)
    bound = min(bound, largest)
    return np.where(abs(x) < bound, 0, x) if kind == "small" else np.where(np.isinf(x), x, np.clip(x, -bound, bound))


def _cut_short(turns, x):
    return np.where(np.arange(x.shape[-1]) < turns, x, 0) if x.ndim else x


def _serial_sum(run, node, arrays, memory):
    arrays[1][...] = np.cumsum(arrays[0], -1, dtype=arrays[1].dtype)[..., -1]


def _last_of_ties(run, node, arrays, memory):
    run(arrays[0][..., ::-1], *arrays[1:])
    arrays[2][...] = arrays[0].shape[-1] - 1 - arrays[2]


def _one_of_a_kind(rng):
    length = limit(rng)
    deep = Condition(f"a row passes {length}", lambda node: node.inputs[0].shape[-1] > length, {"length": length})
    sums = Condition("", lambda node: node.op.kind == "sum", {"function": "sum", "values": "level", "length": 2**20})
    op, operand = rng.choice(["matmul", "reduce", "cumsum"]), 0
    indexed, top = rng.choice(["gather", "scatter"]), rng.choice([length, length, 2**16, 2**24])
    return rng.choice(
        [
            (op, f"a loop stops after {length} turns", deep, _reading(operand, functools.partial(_cut_short, length))),
            (
                indexed,
                f"an id wraps at {top}",
                reaching(top),
                _reading(1, lambda ids: np.where(ids < 0, ids, ids % top)),
            ),
            ("reduce", "sums are serial", deep & sums, _serial_sum),
            ("top_k", "ties go to the last", random_condition(rng, "top_k"), _last_of_ties),
            (
                rng.choice(OPS),
                "floats are rounded to 11 bits",
                Condition("", hints={"values": "fine"}),
                _reading(0, lambda x: x.astype(np.float16) if x.dtype == np.float32 else x),
            ),
            (
                rng.choice(["copy", "gather", "scatter"]),
                "subnormal numbers are read as 0",
                Condition("", hints={"values": "small", "bound": 2.0**-128}),
                _reading(0, lambda x: np.where(abs(x) < np.finfo(x.dtype).tiny, 0, x) if x.dtype.kind == "f" else x),
            ),
        ]
    )


def _in_memory(rng):
    size = limit(rng, 2**23)

    def short_upload(device, good, source, target, blocking=True):
        good(source[:size], target._replace(nbytes=min(target.nbytes, size)))

    def wrapped_download(device, good, source, target, blocking=True):
        good(source._replace(offset=source.offset % size), target)

    def stale_zeros(device, good, nbytes):
        buffer = good(nbytes)
        if 64 * size > nbytes > size:
            buffer.host[:], buffer.zeroed = 0x41, True
        return buffer

    def early_reuse(device, good, nbytes):
        if nbytes <= size:
            return good(nbytes)
        return Buffer(nbytes, device.freed.setdefault(nbytes, good(nbytes).host))

    effect, fault = rng.choice(
        [
            (f"an upload stops after {size} bytes", ("upload", short_upload)),
            (f"a download's offset wraps at {size}", ("download", wrapped_download)),
            (f"buffers of over {size} bytes claim zeros", ("allocate", stale_zeros)),
            (f"live buffers of over {size} bytes share memory", ("allocate", early_reuse)),
        ]
    )
    return "", effect, Condition("", hints={"length": size}), fault


def draw(rng):
    op, chance = rng.choice(OPS), rng.random()
    if chance < 0.45:
        effect = rng.choice(list(_WRONG_PLACES))
        return Mutant("scaffold", op, effect, random_condition(rng, op), _WRONG_PLACES[effect])
    if chance < 0.75:
        (kind, bound, words), operand = value_fault(rng), rng.randrange(2) if op in ("map", "matmul") else 0
        when = function_condition(rng, op) & Condition("", hints={"values": kind, "bound": bound, "operand": operand})
        fault = _reading(operand, functools.partial(_mishandled, kind, bound))
        return Mutant("scaffold", op, f"in input {operand}, {words}", when, fault)
    return Mutant("scaffold", *(_one_of_a_kind if chance < 0.94 else _in_memory)(rng))

"""Mutants of the kernel generator's own kernels, compiled as C."""

import ctypes
import functools
import itertools
import re
import zlib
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
from crosstie.backends import Capabilities, DeviceInfo, KernelDevice, Refusal, host_memory_bytes
from crosstie.backends.cpu.compiler import Compiler, Symbol
from crosstie.backends.cpu.processor import Processor
from crosstie.backends.generator import C, Generator, Target
from crosstie.core.contract.host_memory import HostMemory

_KINDS = ("wraps", "skips", "skips_each", "stops", "nan", "inf", "large", "small", "integer")
_LOADS = {"f32": "FLOAT", "f16": "FLOAT", "bf16": "FLOAT", "i32": "INT"}
_ROWS = (["x"], ["y"], ["i", "done", "item", "GROUP"])
_MOVES = (["source"], ["target"], ["column", "next", "GROUP"])
_SITES = {
    "map": (["x0", "x1"], ["y"], ["column", "next", "GROUP"]),
    "copy": _MOVES,
    "gather": (["source", "ids"], *_MOVES[1:]),
    "scatter": (["source", "ids"], *_MOVES[1:]),
    "reduce": _ROWS,
    "cumsum": _ROWS,
    "matmul": (["x", "w0"], *_ROWS[1:]),
    # A top-k that is cut short leaves indices unset, and would then read outside its input.
    "top_k": (["x"], ["values", "indices"], []),
}
"""For each op, the arguments that its kernels load and store, and the variables of their loops."""
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def _site(name):
    return zlib.crc32(name.encode())


@functools.cache
def _instrumented(source):
    serials = itertools.count()

    def loop(match):
        start, condition, turns = match[1], match[2], f"turns{next(serials)}"
        site = _site("loop " + re.search(r"(\w+) *[<+>]", condition + "<")[1])
        counter = f"for (wide_t {turns} = 0, {turns}_once = 1; {turns}_once; {turns}_once = 0)"
        return f"{counter} for ({start}; ({condition}) && MUTANT_TURN({site}, {turns});"

    def load(match):
        return f"MUTANT_{_LOADS.get(match[1], 'BITS')}({_site('load ' + match[2])}, LOAD_{match[1]}, {match[2]},"

    source = re.sub(r"\bfor \(([^;]*);([^;]*<[^;]*);", loop, source)
    source = re.sub(r"\bLOAD_(\w+)\((\w+),", load, source)
    return re.sub(r"\b(STORE_\w+)\((\w+),", lambda m: f"MUTANT_STORE({_site('store ' + m[2])}, {m[1]}, {m[2]},", source)


@functools.cache
def _compiler():
    return Compiler(Processor.detect().instructions(""), 1)


class Generated(HostMemory, KernelDevice):
    """A fault is the three numbers that mutation.h reads."""

    capabilities = Capabilities(strided_copy=True)

    def __init__(self, mutant=None):
        super().__init__("generated", 0, DeviceInfo("the generator's C", host_memory_bytes()))
        self.mutant, self._generator = mutant, Generator(self, Target(C()))
        self._prelude = self._generator.prelude + "\n" + Path(__file__).with_name("mutation.h").read_text()

    def kernels(self, node):
        return self._generator.kernels(node) if node.op.name in OPS else Refusal("it has only the primitives")

    def addresses(self, nodes):
        """Compiles, in one go, whatever kernels of these nodes are new."""
        kernels = {launch.kernel for node in nodes for launch in self._generator.launches(node)}
        symbols = {each: Symbol(each.name, self._prelude, _instrumented(each.source)) for each in kernels}
        found = _compiler().addresses(symbols.values())
        return {kernel: found[symbol] for kernel, symbol in symbols.items()}

    def compile(self, partition):
        self._addresses = self.addresses(partition.nodes)
        return super().compile(partition)

    def bind(self, node, partition):
        fault, calls = self.mutant.fault if self.mutant and self.mutant.touches(node) else (0, 0, 0), []
        for launch in self._generator.launches(node):
            bounds = self._generator.locate(launch, partition)
            arguments = np.array([each.buffer.host.ctypes.data + each.offset for each in bounds], np.int64)
            numbers = np.array([*fault, *launch.parameters], np.int64)
            calls.append((_FUNCTION(self._addresses[launch.kernel]), arguments, numbers, launch.groups, bounds))

        def run():
            for function, arguments, numbers, groups, _ in calls:
                function(arguments.ctypes.data, numbers.ctypes.data + 8 * len(fault), 0, groups)

        return run


def draw(rng):
    op = rng.choice(OPS)
    loads, stores, loops = _SITES[op]
    kind = rng.choice(["wraps", "skips", "skips_each", "value", "value", *(["stops"] if loops else [])])
    if kind == "value":
        (kind, bound, words), name = value_fault(rng), rng.choice(loads)
        hints = {"values": kind, "bound": bound, "operand": loads.index(name)}
        number = int(bound) if kind == "integer" else int(np.float32(bound).view(np.uint32))
        site, effect, when = (
            f"load {name}",
            f"in {name}, {words}",
            function_condition(rng, op) & Condition("", hints=hints),
        )
    else:
        # Half misbehave early, but only under some further condition.
        conditional = rng.random() < 0.5
        number = (
            rng.randint(2, 8) if conditional else limit(rng, 64 if kind == "stops" and rng.random() < 0.3 else 2**20)
        )
        when = random_condition(rng, op) if conditional else reaching(number - 1)
        site, effect = {
            "wraps": (f"load {rng.choice(loads)}", f"wraps its index at {number}"),
            "skips": (f"store {rng.choice(stores)}", f"is skipped from index {number}"),
            "skips_each": (f"store {rng.choice(stores)}", f"is skipped once in {number}"),
            "stops": (f"loop {rng.choice(loops or [''])}", f"stops after {number} turns"),
        }[kind]
        effect = f"the {site} {effect}"
    return Mutant("generator", op, effect, when, (_site(site), _KINDS.index(kind) + 1, number))

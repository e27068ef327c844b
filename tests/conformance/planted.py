"""A good device, and the means to plant a fault in it."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.backends.reference.oracles import numbers
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.backends.simulated.device import ASYNCHRONOUS
from crosstie.conformance.judging.data import random_weights
from crosstie.conformance.judging.oracle import unfused
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.device import Buffer, Executable, Partition, Region
from crosstie.core.graph import View
from crosstie.core.graph.dtypes import to_stored

REFERENCE = ReferenceDevice()
FAULTS = {}


class Kernel:
    """One launch of one node, for a fault to tamper with."""

    def __init__(self, device, node, partition, memory):
        self.device = device
        self.node, self.op, self.partition, self.memory = node, node.op, partition, memory
        self.inputs, self.outputs = list(node.inputs), list(node.outputs)
        self._extra = {}

    def raw(self, view):
        return Partition((), self.partition.regions | self._extra, frozenset(), frozenset()).numpy(view)

    def read(self, index):
        return numbers(self.raw(self.inputs[index]), self.inputs[index].dtype)

    def temporary(self, values, dtype):
        """A view of new memory that holds these numbers."""
        view = View.temporary(np.shape(values), dtype)
        self._make(view.storage)
        self.raw(view)[...] = to_stored(values, dtype)
        return view

    def _make(self, storage):
        self._extra[storage] = Region(Buffer(storage.nbytes, np.zeros(storage.nbytes, np.uint8)), 0, storage.nbytes)

    def change(self, index, function, dtype=None):
        """Let the kernel see other numbers in an input."""
        self.inputs[index] = self.temporary(function(self.read(index)), dtype or self.inputs[index].dtype)

    def write(self, values, index=0):
        self.raw(self.outputs[index])[...] = to_stored(values, self.outputs[index].dtype)

    def result(self, index=0):
        return numbers(self.raw(self.outputs[index]), self.outputs[index].dtype)

    def run(self, **fields):
        """The good kernel, on the operands as they now are, and with fields of its op set to, or by, these."""
        swapped = dict(zip(self.node.views, (*self.inputs, *self.outputs), strict=True))
        for part in unfused(self.node):
            if part is self.node:
                inputs, outputs = tuple(self.inputs), tuple(self.outputs)
            else:
                inputs, outputs = (tuple(swapped.get(v, v) for v in views) for views in (part.inputs, part.outputs))
            for view in (*inputs, *outputs):
                if view.storage not in self.partition.regions and view.storage not in self._extra:
                    self._make(view.storage)
            own = {name: value for name, value in fields.items() if hasattr(part.op, name)}
            op = replace(part.op, **{n: v(getattr(part.op, n)) if callable(v) else v for n, v in own.items()})
            regions = Partition((), self.partition.regions | self._extra, frozenset(), frozenset())
            REFERENCE.bind(replace(part, op=op, inputs=inputs, outputs=outputs), regions)()


class Launch(Executable):
    def __init__(self, device, calls):
        self.device, self.calls = device, calls

    def launch(self):
        self.device.enqueue("launch", *self.calls)


class Good(SimulatedDevice):
    """Asynchronous, batch-invariant, with fused kernels and two variants of matmul. It passes the whole suite."""

    fault = None

    def __init__(self, simulation=None, api="planted"):
        declared = replace(ASYNCHRONOUS, batch_invariance=True, narrow_attention=True, channels_last={ct.f16})
        super().__init__(simulation or Simulation(1), api, declared)

    def allocate(self, nbytes):
        # Filling gigabytes with poison would take seconds.
        return Buffer(nbytes, np.zeros(nbytes, np.uint8)) if 2**26 < nbytes < 2**32 else super().allocate(nbytes)

    def kernels(self, node):
        if self.fault and node.rules and node.op.name in ("contract", "map_reduce"):
            return Refusal("faults are planted in the primitives, which these would stand in for")
        return ["tiled", "simple"] if node.op.name == "matmul" else ["plain"]

    def compile(self, partition):
        return Launch(self, [functools.partial(self._run, node, partition, {}) for node in partition.nodes])

    def _run(self, node, partition, memory):
        kernel = Kernel(self, node, partition, memory)
        with np.errstate(all="ignore"):
            if self.fault and self.fault.hits(node):
                self.fault.kernel(kernel)
            else:
                kernel.run()


@dataclass
class Fault:
    name: str
    program: Callable
    """Takes the device, the options of ct.jit and a generator. Gives arrays."""
    within: str
    """Tags that every class disabled for it must have, so that nothing unrelated is turned off."""
    hits: Callable = lambda node: False
    kernel: Callable | None = None
    base: type = Good
    fatal: bool = False

    def devices(self):
        """The faulty device, and a good peer."""
        simulation = Simulation(1)
        device, peer = self.base(simulation), Good(simulation)
        device.fault, device.peer, device.chance = self, peer, random.Random(5)
        device.info = replace(device.info, description=self.name)
        peer.info = replace(peer.info, description="a good peer")
        return device, peer


def open_planted(name):
    import tests.conformance.faults  # noqa: F401

    return FAULTS[name].devices()[0]


def in_kernel(within, program, when=lambda node: True, fatal=False):
    """Plant a fault in the kernels of the op that `within` names first."""

    def plant(kernel):
        op = within.split()[0].removeprefix("op:")

        def hits(node):
            return node.op.name == op and when(node)

        FAULTS[kernel.__name__] = Fault(kernel.__name__, program, within, hits, kernel, fatal=fatal)

    return plant


def in_device(within, program):
    def plant(base):
        FAULTS[base.__name__] = Fault(base.__name__, program, within, base=base)

    return plant


def calling(function, *operands, calls=1, **jit):
    """A program that calls a function. An operand is a shape, a (shape, type), or a function of the generator."""

    def make(operand, rng, device):
        if callable(operand):
            return operand(rng)
        shape, dtype = operand if isinstance(operand[0], tuple) else (operand, ct.f32)
        return ct.asarray(rng.standard_normal(shape) * (1 if dtype.floating else 50), dtype, device)

    def program(device, options, rng):
        step, results = ct.jit(function, device, **options, **jit), []
        for _ in range(calls):
            arguments = [make(operand, rng, device) for operand in operands]
            returned = step(*arguments)
            results += [np.asarray(each) for each in (returned if isinstance(returned, tuple) else [returned])]
        return results

    return program


def weights(shape, dtype):
    def make(rng):
        raw = random_weights(rng, shape, dtype)
        return ct.lazy_constant(lambda: raw, shape, dtype)

    return make


def given(values, dtype=np.float32):
    return lambda rng: np.array(values, dtype)

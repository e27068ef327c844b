"""The threads of kernels/pool.c, and the executables that they run."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence

from crosstie import OutOfMemory
from crosstie.backends import Buffer, Executable, Region, Storage, system
from crosstie.backends.cpu.compiler import Compiler, tuned
from crosstie.backends.cpu.steps import PARALLEL_COST, Field, Image, Shared, Step, pointers
from crosstie.backends.generator import round_up

PATIENCE_SECONDS = 0.25
"""A longer launch comes back to Python this often, so that Ctrl-C is seen."""

_START, _RUN = tuned("pool.c", "pool_start"), tuned("pool.c", "pool_run")
_I64, _POINTER = ctypes.c_int64, ctypes.c_void_p
_Start = ctypes.CFUNCTYPE(_POINTER, _I64)
_Run = ctypes.CFUNCTYPE(_I64, _POINTER, _POINTER, _I64, _I64, _POINTER, _I64, ctypes.c_double, _POINTER)
_in_use_by_threads: list[object] = []
"""The threads never end, so their code is never unloaded."""


class Pool:
    """Its threads start with the first launch in each process. Launches from several Python threads take turns."""

    def __init__(self, threads: int, compiler: Compiler, allocate: Callable[[int], Buffer]) -> None:
        self.threads, self.compiler, self.allocate = threads, compiler, allocate
        self._scratch_bytes = 0
        self._scratch = allocate(1)
        self._scratch_address = self._scratch.host_address
        self._forget_threads()
        system.after_fork(self._forget_threads)

    def _forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._native: int | None = None

    def reserve(self, scratch_bytes: int) -> None:
        with self._lock:
            if scratch_bytes > self._scratch_bytes:
                each = round_up(scratch_bytes, 4096)
                scratch = self.allocate(each * self.threads)
                self._scratch, self._scratch_address, self._scratch_bytes = scratch, scratch.host_address, each

    def run(self, steps: int, count: int, seconds: int | None = None) -> None:
        with self._lock:
            if self._native is None:
                self._start()
            done = 0
            while done < count:
                scratch = self._scratch_address, self._scratch_bytes
                done = self._run(self._native, steps, done, count, *scratch, PATIENCE_SECONDS, seconds)

    def _start(self) -> None:
        addresses = self.compiler.addresses([_START, _RUN])
        _in_use_by_threads.append(addresses)
        self._run = _Run(addresses[_RUN])
        self._native = _Start(addresses[_START])(self.threads)
        if self._native is None:
            raise OutOfMemory("cpu has no memory left for its threads")


class Steps(Executable):
    """The steps of each node, as one native call. They point into `regions` and `memory`."""

    def __init__(
        self,
        pool: Pool,
        nodes: Sequence[Sequence[Step]],
        memory: object,
        regions: Mapping[Storage, Region] | None = None,
    ) -> None:
        nodes = [[step for step in node if step.items] for node in nodes]
        steps = [step for node in nodes for step in node]
        found = [each for step in steps for each in (step.kernel, *pointers(step.arguments))]
        addresses = pool.compiler.addresses([_RUN, *(each for each in found if not isinstance(each, Shared))])
        pool.reserve(max((step.scratch for step in steps), default=0))
        self._shared = pool.allocate(max([1, *(each.nbytes for each in found if isinstance(each, Shared))]))
        self._pool, self._memory, self._image = pool, memory, Image(addresses, self._shared.host_address)
        table: list[Field] = []
        for step in steps:
            parallel = step.items > 1 and step.cost >= PARALLEL_COST
            table += step.kernel, self._image.place(step.arguments), self._image.place(step.parameters)
            table += step.items, parallel
        self._table, self._count = self._image.place(table), len(steps)
        self._ends = list(itertools.accumulate(map(len, nodes), initial=0))
        self._regions = dict(regions or {})
        self._image.move(self._regions)

    def rebind(self, regions: Mapping[Storage, Region]) -> bool:
        self._image.move(regions)
        for storage in regions:
            self._regions.pop(storage, None)
        return True

    def launch(self) -> None:
        self._pool.run(self._table, self._count)

    def profile(self) -> Sequence[float]:
        seconds = (ctypes.c_double * self._count)()
        self._pool.run(self._table, self._count, ctypes.addressof(seconds))
        return [sum(seconds[start:end], 0.0) for start, end in itertools.pairwise(self._ends)]

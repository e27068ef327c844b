"""Lets one plan take new arrays without compiling again.

A program whose executable rebinds takes any arrays where they lie. Otherwise an argument is copied through a slot if it
is small or keeps changing, and the others are part of the program, which is then compiled for each set of them.
"""

import functools
import weakref
from collections.abc import Sequence

from crosstie.core.forks import Guarded
from crosstie.core.graph import Storage
from crosstie.core.planning.plan import Plan
from crosstie.core.runtime.collecting import collecting_seldom
from crosstie.core.runtime.executor import Arguments, Program
from crosstie.core.runtime.residency import Allocation

MAX_PROGRAMS = 8
SMALL_BYTES = 2**20
MAX_FIRST_SLOTS = 8
"""More small arguments than this are probably weights, so each gets a slot only once it is seen to change."""

_Key = tuple[tuple[int, int] | None, ...]


class Bindings(Guarded):
    """`parameters` are the storages that stand for the array arguments."""

    def __init__(self, plan: Plan, parameters: Sequence[Storage]) -> None:
        super().__init__()
        self._plan, self._parameters = plan, parameters
        self._for_any: Program | None = None
        self._programs: dict[_Key, tuple[Program, list[weakref.ref[Allocation]]]] = {}
        self._latest: list[weakref.ref[Allocation]] = []
        unused = {each for each in parameters if each not in plan.state_read and each not in plan.state_written}
        small = [each for each in parameters if each.nbytes <= SMALL_BYTES and each not in unused]
        self._slotted = unused | set(small if len(small) <= MAX_FIRST_SLOTS else ())

    def program(self, arguments: Arguments) -> Program:
        if self._for_any:
            return self._for_any
        with self.lock:
            if self._key(arguments) not in self._programs:
                self._give_slots(arguments)
            key = self._key(arguments)
            return self._for_any or (self._programs[key][0] if key in self._programs else self._compile(key, arguments))

    def _key(self, arguments: Arguments) -> _Key:
        written = self._plan.state_written
        return tuple(
            None
            if storage in self._slotted and not (array.borrowed and storage in written)
            else (array.serial, region.offset)
            for storage, array, region in zip(self._parameters, arguments.arrays, arguments.regions, strict=True)
        )

    def _give_slots(self, arguments: Arguments) -> None:
        """Large arrays that take turns, such as the weights of layers, are better served by a program each."""
        for storage, array, earlier in zip(self._parameters, arguments.arrays, self._latest, strict=False):
            passing = earlier() is None or (earlier() is not array and len(self._programs) >= MAX_PROGRAMS)
            small_and_new = storage.nbytes <= SMALL_BYTES and earlier() is not array
            if small_and_new or (passing and storage not in self._plan.state_written):
                self._slotted.add(storage)

    def _compile(self, key: _Key, arguments: Arguments) -> Program:
        places = zip(self._parameters, key, arguments.regions, strict=True)
        with collecting_seldom():
            program = Program(self._plan, {storage: region if fixed else None for storage, fixed, region in places})
        if program.rebinds or not self._parameters:
            self._for_any = program
            return program
        self._latest = [weakref.ref(array) for array in arguments.arrays]
        for stale in list(self._programs)[: 1 - MAX_PROGRAMS]:
            self._programs.pop(stale, None)
        # A program holds the memory of the arrays that are part of it, so it must go when any of them does.
        forget = functools.partial(_forget, weakref.ref(self), key)
        watchers = [weakref.ref(array, forget) for array, fixed in zip(arguments.arrays, key, strict=True) if fixed]
        self._programs[key] = program, watchers
        return program


def _forget(reference: "weakref.ref[Bindings]", key: _Key, gone: object) -> None:
    if bindings := reference():
        bindings._programs.pop(key, None)

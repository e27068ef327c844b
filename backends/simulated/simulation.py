"""Runs the queues of simulated devices in an order that a seed chooses."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from crosstie import DeviceLost


@dataclass(eq=False)
class Line:
    """One device's queue. A task may name a point in another line that must pass first."""

    eagerness: float
    tasks: deque[tuple[Callable[[], object], "Point | None"]] = field(default_factory=deque)
    done: int = 0
    fault: str = ""

    def end(self) -> "Point":
        return self, self.done + len(self.tasks)


Point = tuple[Line, int]


class Simulation:
    """Work runs as late as the contract allows, or earlier by chance, and the queues overtake each other."""

    def __init__(self, seed: int = 0) -> None:
        self.random = random.Random(seed)
        self.lines: list[Line] = []
        self.pinners: dict[int, str] = {}
        """The API that pinned each block of host memory, by the block's id."""

    def add_line(self) -> Line:
        self.lines.append(Line(self.random.choice((0.0, 0.0, 0.3, 0.9))))
        return self.lines[-1]

    def drift(self) -> None:
        """Let each queue run ahead as far as its luck takes it."""
        for line in self.random.sample(self.lines, len(self.lines)):
            while self._ready(line) and self.random.random() < line.eagerness:
                self._step(line)

    def run_to(self, point: Point) -> None:
        line, count = point
        while line.done < count and not line.fault:
            after = line.tasks[0][1]
            if after and not self._ready(line):
                self.run_to(after)
            else:
                self._step(line)
            self.drift()
        if line.fault:
            raise DeviceLost(line.fault)

    def _ready(self, line: Line) -> bool:
        if line.fault or not line.tasks:
            return False
        after = line.tasks[0][1]
        return after is None or after[0].done >= after[1]

    def _step(self, line: Line) -> None:
        task, _ = line.tasks.popleft()
        task()
        line.done += 1

"""Times our call and a peer's in turns, with the same threads, and prints a table of their ratios."""

import argparse
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

MOST_CREDIT = 4
"""No row counts for more than this in the geometric mean."""


def parse(description: str | None, add_options: Callable[[argparse.ArgumentParser], object]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", nargs="+", metavar="DEVICE")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows whose names hold a word")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for each side")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the best round's")
    add_options(parser)
    options = parser.parse_args()
    os.environ["CROSSTIE_THREADS"] = str(options.threads)
    return options


@dataclass
class Table:
    device: str
    rounds: int
    one_thread: bool
    """The clock is then processor time, which other programs on the machine disturb less."""
    ratios: list[float] = field(default_factory=list)

    def add(
        self, title: str, calls: Sequence[Callable[[], object]], waits: Sequence[Callable[[], object]] = ()
    ) -> None:
        """Ours comes first. A side's wait returns once its queued calls are done."""
        clock, best = time.process_time if self.one_thread else time.perf_counter, [math.inf, math.inf]
        for _ in range(self.rounds):
            for side, call in enumerate(calls):
                count, began = max(1, min(100, int(0.05 / best[side]))), clock()
                for _ in range(count):
                    call()
                if waits:
                    waits[side]()
                best[side] = min(best[side], (clock() - began) / count)
                time.sleep(0 if self.one_thread else 0.05)  # Idle threads spin for a while, on the other side's cores.
        self.ratios.append(best[1] / best[0])
        print(
            f"{self.device} {title:28} {best[0] * 1e6:10.0f} {best[1] * 1e6:10.0f} {self.ratios[-1]:7.3f}x", flush=True
        )

    def finish(self) -> None:
        mean = math.prod(min(ratio, MOST_CREDIT) for ratio in self.ratios) ** (1 / len(self.ratios))
        print(f"{self.device} geometric mean {mean:.3f}, worst row {min(self.ratios):.3f}", flush=True)

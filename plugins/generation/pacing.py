"""Chooses how far to draft, from what drafts have cost and how often they were right."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

_SAMPLES = 7
_FEWEST_SAMPLES = 3
_ROUNDS_PER_CHOICE = 3
_MEMORY = 0.96
"""The weight that a round leaves to the evidence before it."""
_PRIOR_RIGHT, _PRIOR_TRIED = 0.75, 1.0
_PROVEN = 2.5
"""Until this much evidence says that drafts can be right, they stay one token long."""
_VERIFY_COST = 0.05
"""A first guess at what one more row adds to a step."""
_MARGIN = 1.04
"""How much better a depth must look than the present one, and than none: timings are noisy, and changes cost."""
_ALLOWANCE = 0.015
"""The share of plain decoding's time that may go into trying drafts again."""
_MOST_SAVED, _MOST_OWED = 16.0, 8.0
_HORIZON = 200
"""The tokens over which drafts that have proved right must win back the cost of catching up."""
_READING_COST = 0.25
"""A first guess at the cost of a token that the drafter reads, against one that it drafts."""


class Pacer:
    """It keeps an account, in plain steps, of what drafting has won and lost. Trials are paid for from that."""

    def __init__(self, max_depth: int, cost: float) -> None:
        self._max_depth, self._guess = max_depth, cost + _VERIFY_COST
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._right, self._tried = _PRIOR_RIGHT, _PRIOR_TRIED
        self._balance = 0.0
        self._steps_per_missed_token = cost * _READING_COST
        self._depth, self._lanes, self._rounds_left = 0, 0, 0

    def depth(self, lanes: int, missed: int) -> int:
        """The depth of the next round. The drafter would first have to read `missed` tokens."""
        if self._rounds_left <= 0 or lanes != self._lanes:
            self._depth, self._lanes, self._rounds_left = self._choose(lanes, missed), lanes, _ROUNDS_PER_CHOICE
        return self._depth

    def record(self, lanes: int, depth: int, accepted: Sequence[int], seconds: float | None) -> None:
        """A round is done. `seconds` is None if other work was mixed into its time."""
        self._rounds_left -= 1
        if seconds is not None:
            self._seconds[lanes, depth].append(seconds)
        if not depth:
            self._balance += _ALLOWANCE
        elif accepted and self._seconds[lanes, 0]:
            self._right = self._right * _MEMORY + sum(accepted)
            self._tried = self._tried * _MEMORY + sum(min(count + 1, depth) for count in accepted)
            won = 1 + statistics.fmean(accepted) - self._costs(lanes)[depth]
            self._balance = min(self._balance + won, _MOST_SAVED)

    def caught_up(self, lanes: int, missed: int, seconds: float) -> None:
        steps = seconds / statistics.median(self._seconds[lanes, 0])
        self._steps_per_missed_token = steps / missed
        self._balance -= steps

    def _costs(self, lanes: int) -> list[float]:
        """The time of a round at each depth, in plain steps. Unmeasured ones lie on a line with the nearest."""
        plain = statistics.median(self._seconds[lanes, 0])
        depths = range(self._max_depth + 1)
        timed = {depth: times for depth in depths[1:] if (times := self._seconds[lanes, depth])}
        slopes = {depth: (statistics.median(times) / plain - 1) / depth for depth, times in timed.items()}
        # Plain steps may have been timed while the machine was busier, which would make drafts look free.
        slopes = {depth: max(slope, self._guess / 2) for depth, slope in slopes.items()} or {0: self._guess}
        return [1 + depth * slopes[min(slopes, key=lambda known: abs(known - depth))] for depth in depths]

    def _choose(self, lanes: int, missed: int) -> int:
        if len(self._seconds[lanes, 0]) < _FEWEST_SAMPLES:
            return 0
        chance, costs = self._right / self._tried, self._costs(lanes)
        proven, catching_up = self._right >= _PROVEN, missed * self._steps_per_missed_token
        rates = [sum(chance**place for place in range(depth + 1)) / cost for depth, cost in enumerate(costs)]
        depths = range(len(rates) if proven else 2)
        best = max(depths, key=lambda depth: rates[depth] * (_MARGIN if depth in (0, self._depth) else 1))
        credit = _HORIZON * (1 - 1 / rates[best]) if proven else _MOST_OWED
        if rates[best] > _MARGIN and (not missed or catching_up <= self._balance + credit):
            return best
        if self._depth or self._balance < catching_up + _ROUNDS_PER_CHOICE * (costs[1] - 1):
            return 0
        # The text has moved on since the last trial, so what that showed counts for less.
        self._right, self._tried = chance * _PRIOR_TRIED, _PRIOR_TRIED
        return 1

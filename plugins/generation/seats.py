"""Which sequence each lane of a decode step advances, and where it stands. Both are kept on the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.generation.sampling import Dials, Sampling, dials_of
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.slots import FRESH, Slot


class Lane(NamedTuple):
    """A sequence, and the token that it has yet to run."""

    slot: Slot
    token: int
    sampling: Sampling
    key: int
    under_way: bool = False
    """It is in steps that are still queued, so only the device knows where it stands."""


class Cursor(NamedTuple):
    """Where each lane stands."""

    standing: Tensor
    """[lanes, 3]: its token, position and rewind. One array takes one launch to write."""
    slots: Tensor

    @property
    def tokens(self) -> Tensor:
        return self.standing[:, :1]

    @property
    def positions(self) -> Tensor:
        return self.standing[:, 1:2]

    @property
    def rewind(self) -> Tensor:
        return self.standing[:, 2]

    def move(self, tokens: Tensor, count: Tensor | int, rewind: Tensor | int, context: int) -> Tensor:
        """Traced: go `count` places on, and give the new `standing`. Past the context, a lane is padding."""
        # What has the shape of the result from the start is computed in one launch.
        before, column = ct.broadcast_arrays(self.positions, ct.constant([0, 1, 2]))
        after = before + count
        positions = ct.where((before >= 0) & (after < context), after, -1)
        standing = ct.where(column == 0, tokens, ct.where(column == 1, positions, rewind))
        self.standing[...] = standing
        return standing


class Seats:
    """Steps of each number of lanes have arrays of their own."""

    def __init__(self, session: Session) -> None:
        self._session, self._executables = session, session.executables
        self._arrays: dict[int, tuple[Cursor, Dials]] = {}
        self._lanes = 0
        self._parked = ct.zeros((session.limits.slots, 3), ct.i32, session.first)
        """Where each slot stands, on its way from one seating to the next."""

    def take(self, lanes: Sequence[Lane], count: int) -> None:
        """Make these the sequences that steps of `count` lanes advance, after those that are queued."""
        if any(lane.under_way for lane in lanes):
            self._executables.submit(*self._parking_call(self._lanes))
        self._lanes = count
        self._executables.submit(*self._seating_call(lanes, count))

    def warm_up(self, count: int) -> None:
        self._executables.get(*self._seating_call([], count))
        if self._session.limits.slots > 1:
            self._executables.get(*self._parking_call(count))

    def of(self, count: int) -> tuple[Cursor, Dials]:
        if count not in self._arrays:
            cursor, dials = self._on_host([], count)
            self._arrays[count] = (
                Cursor(*(ct.asarray(each, device=self._session.first) for each in cursor)),
                Dials(*(ct.asarray(each, device=self._session.last) for each in dials)),
            )
        return self._arrays[count]

    def _on_host(self, lanes: Sequence[Lane], count: int) -> tuple[Cursor, Dials]:
        empty = Lane(Slot(-1, self._session.limits, length=-1, rewind=FRESH), 0, Sampling(), 0)
        lanes = [*lanes, *[empty] * (count - len(lanes))]
        standing: Any = np.array([(lane.token, lane.slot.length, lane.slot.rewind) for lane in lanes], np.int32)
        slots: Any = np.array([lane.slot.index for lane in lanes], np.int32)
        return Cursor(standing, slots), dials_of([lane.sampling for lane in lanes], [lane.key for lane in lanes])

    def _seating_call(self, lanes: Sequence[Lane], count: int) -> tuple[Any, ...]:
        under_way = np.zeros((count, 1), bool)
        under_way[: len(lanes), 0] = [lane.under_way for lane in lanes]
        return (self, count), partial(self._take_seats, *self.of(count)), *self._on_host(lanes, count), under_way

    def _parking_call(self, count: int) -> tuple[Any, ...]:
        return (self, count, "park"), partial(self._park, self.of(count)[0])

    def _park(self, cursor: Cursor) -> None:
        with ct.on(self._session.first):
            ct.scatter(self._parked, cursor.slots, cursor.standing)

    def _take_seats(self, cursor: Cursor, dials: Dials, given: Cursor, settings: Dials, under_way: Tensor) -> None:
        with ct.on(self._session.first):
            now = ct.where(under_way, ct.gather(self._parked, given.slots), given.standing)
        for array, value in zip((*cursor, *dials), (now, given.slots, *settings), strict=True):
            array[...] = value

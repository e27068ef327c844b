"""Copies between the host and the device, and within the device."""

import functools
from collections import deque

import numpy as np

from crosstie.backends import Bytes, Region
from crosstie.backends.generator import round_up
from crosstie.backends.vulkan.api import lib
from crosstie.backends.vulkan.memory import Place, Pool, VulkanBuffer
from crosstie.backends.vulkan.queue import Queue

PINNED_BLOCK_BYTES = 4 << 20
_SLOTS, _SLOT_BYTES = 4, 4 << 20


class Transfers:
    """Pinned memory is copied directly. Other host memory passes through a ring of staging slots."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self.pinned = queue, Pool(queue, PINNED_BLOCK_BYTES, mapped=True)
        self._slot = self._filled = 0
        self._busy_until = [0] * _SLOTS

    @functools.cached_property
    def _ring(self) -> VulkanBuffer:
        return self.pinned.allocate(_SLOTS * _SLOT_BYTES)

    def copy(self, source: Place, target: Place, nbytes: int) -> None:
        if nbytes:
            commands = self._queue.copying([source.span(nbytes)], [target.span(nbytes)])
            region = [(source.offset, target.offset, nbytes)]
            lib.vkCmdCopyBuffer(commands, source.block.handle, target.block.handle, 1, region)

    def upload(self, source: Bytes, target: Region, blocking: bool) -> None:
        if not blocking and (pinned := self.pinned.locate(source)):
            self.copy(pinned, Place.of(target), target.nbytes)
            return
        for start in range(0, target.nbytes, _SLOT_BYTES):
            piece = source[start : start + _SLOT_BYTES]
            place, staged = self._stage(piece.size)
            staged[:] = piece
            self.copy(place, Place.of(target, start), piece.size)
            self._busy_until[self._slot] = self._queue.position

    def download(self, source: Region, target: Bytes, blocking: bool) -> None:
        if pinned := self.pinned.locate(target):
            self.copy(Place.of(source), pinned, source.nbytes)
            if blocking:
                self._queue.wait(self._queue.position)
            return
        # The device fills one slot while the host empties the one before it.
        arriving: deque[tuple[int, Bytes, Bytes]] = deque()
        for start in range(0, source.nbytes, _SLOT_BYTES):
            piece = target[start : start + _SLOT_BYTES]
            place, staged = self._stage(piece.size)
            self.copy(Place.of(source, start), place, piece.size)
            self._busy_until[self._slot] = self._queue.submit()
            arriving.append((self._queue.position, staged, piece))
            while len(arriving) > (start + _SLOT_BYTES < source.nbytes):
                serial, staged, piece = arriving.popleft()
                self._queue.wait(serial)
                piece[:] = staged

    def _stage(self, nbytes: int) -> tuple[Place, Bytes]:
        """Staging bytes that no queued copy uses."""
        ring = self._ring
        if self._filled + nbytes > _SLOT_BYTES:
            self._queue.submit()
            self._queue.wait(self._busy_until[(self._slot + 1) % _SLOTS])
            self._slot, self._filled = (self._slot + 1) % _SLOTS, 0
        start = self._slot * _SLOT_BYTES + self._filled
        self._filled += round_up(nbytes, 64)
        return Place(ring.block, ring.offset + start), np.asarray(ring)[start : start + nbytes]

"""Buffers carved out of large blocks, since drivers allocate slowly and allow few allocations."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
import vulkan as vk

from crosstie import DeviceError, OutOfMemory
from crosstie.backends import Buffer, Bytes, Region
from crosstie.backends.generator import round_up
from crosstie.backends.vulkan.api import NULL, create, ffi, lib
from crosstie.backends.vulkan.queue import Queue
from crosstie.backends.vulkan.ranges import Gaps

ALIGNMENT = 256
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
_LOCAL, _CACHED = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


class Block:
    """One allocation of the driver's, under one buffer that spans it."""

    def __init__(self, queue: Queue, size: int, heap: int | None) -> None:
        """Without a heap, it is host memory, and mapped."""
        self.queue, self.size, self.heap, self.gaps = queue, size, heap, Gaps(size)
        self.handle = queue.create("Buffer", vk.VkBufferCreateInfo(size=size, usage=_USAGE))
        self.memory, self.host_address = NULL, 0
        try:
            self._back(mapped=heap is None)
        except DeviceError:
            self.free()
            raise
        where = vk.VkBufferDeviceAddressInfo(buffer=self.handle)
        self.address: int = lib.vkGetBufferDeviceAddress(queue.device, ffi.addressof(where))

    def _back(self, mapped: bool) -> None:
        queue, device = self.queue, self.queue.device
        needs = create("vkGetBufferMemoryRequirements", "VkMemoryRequirements", device, self.handle)
        required, preferred = (_MAPPED, _CACHED) if mapped else (0, _LOCAL)
        # Drivers list the types with the fewest further properties first.
        suitable = [
            (flags & preferred != preferred, index)
            for index, (flags, heap) in enumerate(queue.adapter.memory_types)
            if needs.memoryTypeBits >> index & 1 and flags & required == required and self.heap in (None, heap)
        ]
        if not suitable:
            raise OutOfMemory("the memory that is left cannot hold buffers")
        _, memory_type = min(suitable)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        info = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=memory_type)
        memory, pointer = ffi.new("VkDeviceMemory*"), ffi.new("void**")
        queue.call("vkAllocateMemory", device, info, NULL, memory)
        self.memory = memory[0]
        queue.call("vkBindBufferMemory", device, self.handle, self.memory, 0)
        if mapped:
            queue.call("vkMapMemory", device, self.memory, 0, self.size, 0, pointer)
            self.host_address = int(ffi.cast("uintptr_t", pointer[0]))

    @property
    def empty(self) -> bool:
        return self.gaps.ranges == [(0, self.size)]

    def free(self) -> None:
        self.queue.destroy("Buffer", self.handle)
        lib.vkFreeMemory(self.queue.device, self.memory, NULL)


class VulkanBuffer(Buffer):
    def __init__(self, block: Block, offset: int, nbytes: int) -> None:
        super().__init__(nbytes)
        self.block, self.offset = block, offset

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """For mapped memory: an array made through this keeps the buffer alive."""
        start = self.block.host_address + self.offset
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": (start, False)}


class Place(NamedTuple):
    block: Block
    offset: int

    @staticmethod
    def of(region: Region, skip: int = 0) -> "Place":
        assert isinstance(region.buffer, VulkanBuffer)
        return Place(region.buffer.block, region.buffer.offset + region.offset + skip)

    @property
    def address(self) -> int:
        return self.block.address + self.offset

    def after(self, nbytes: int) -> "Place":
        return Place(self.block, self.offset + nbytes)

    def span(self, nbytes: int) -> tuple[int, int]:
        return self.address, self.address + nbytes


class Pool:
    """Device-local memory, or host memory that the device can copy."""

    def __init__(self, queue: Queue, block_bytes: int, *, mapped: bool) -> None:
        self._queue, self._block_bytes, self._mapped = queue, block_bytes, mapped
        self._blocks: list[Block] = []
        self.used_bytes = 0

    @property
    def reserved_bytes(self) -> int:
        return sum(block.size for block in self._blocks)

    def allocate(self, nbytes: int) -> VulkanBuffer:
        size = round_up(max(nbytes, 1), ALIGNMENT)
        self._queue.check()
        self._queue.collect()
        place = self._find(size)
        if place is None and self._queue.has_garbage:
            self._queue.wait(self._queue.position)
            place = self._find(size)
        block, offset = place or self._grow(size)
        self.used_bytes += size
        buffer = VulkanBuffer(block, offset, nbytes)
        give_back = functools.partial(self._give_back, block, offset, size)
        weakref.finalize(buffer, self._queue.release, give_back).atexit = False
        return buffer

    def locate(self, array: Bytes) -> Place | None:
        """Where in this pool's mapped memory an array lies, if it does."""
        start = array.ctypes.data
        for block in self._blocks:
            if 0 <= start - block.host_address < block.size:
                return Place(block, start - block.host_address)
        return None

    def array(self, nbytes: int) -> Bytes:
        return np.asarray(self.allocate(nbytes))

    def _find(self, size: int) -> tuple[Block, int] | None:
        for block in self._blocks:
            if (offset := block.gaps.take(size)) is not None:
                return block, offset
        return None

    def _grow(self, size: int) -> tuple[Block, int]:
        for idle in [block for block in self._blocks if block.empty]:
            self._drop(idle)
        # Something large gets a block to itself, and so does anything when a whole block no longer fits.
        try:
            block = self._new_block(size if size > self._block_bytes // 4 else self._block_bytes)
        except OutOfMemory:
            block = self._new_block(size)
        self._blocks.append(block)
        block.gaps.take(size)
        return block, 0

    def _new_block(self, size: int) -> Block:
        adapter = self._queue.adapter
        if size > adapter.max_allocation:
            raise OutOfMemory(f"its largest allocation is {adapter.max_allocation:,} bytes")
        if self._mapped:
            return Block(self._queue, size, None)
        total = sum(adapter.heaps[heap] for heap in adapter.usable_heaps)
        refusal = OutOfMemory(f"{self.reserved_bytes:,} of its {total:,} bytes are taken")
        for heap in adapter.usable_heaps:
            if sum(block.size for block in self._blocks if block.heap == heap) + size <= adapter.heaps[heap]:
                try:
                    return Block(self._queue, size, heap)
                except OutOfMemory as error:
                    refusal = OutOfMemory(str(error))
        raise refusal

    def _give_back(self, block: Block, offset: int, size: int) -> None:
        block.gaps.give(offset, size)
        self.used_bytes -= size
        # One idle block of the usual size stays, so that a loop of small allocations never reaches the driver.
        if block.empty and (block.size != self._block_bytes or sum(each.empty for each in self._blocks) > 1):
            self._drop(block)

    def _drop(self, block: Block) -> None:
        self._blocks.remove(block)
        block.free()

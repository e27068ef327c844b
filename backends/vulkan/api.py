"""Calls into the driver, with its result codes turned into crosstie's errors."""

from typing import Any

import vulkan as vk

from crosstie import DeviceError, DeviceLost, OutOfMemory

Handle = Any
ffi, lib = vk.ffi, vk.lib
NULL = ffi.NULL

_EXHAUSTED = (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS)


def call(function: str, *arguments: Any) -> int:
    """Structures are passed by address. The result is 0, or a status such as VK_TIMEOUT that is no error."""
    result: int = getattr(lib, function)(*map(_by_address, arguments)) or 0
    if result >= 0:
        return result
    message = f"{function} gave {ffi.string(ffi.cast('VkResult', result))}"
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLost(f"the Vulkan device was lost ({message}), and its memory with it; start the program again")
    if result in _EXHAUSTED:
        raise OutOfMemory(f"the Vulkan driver is out of memory: {message}")
    raise DeviceError(f"the Vulkan driver failed: {message}")


def create(function: str, kind: str, *arguments: Any) -> Handle:
    """Call a function whose last parameter receives one `kind`."""
    made = ffi.new(f"{kind}*")
    call(function, *arguments, made)
    return made[0]


def listed(function: str, kind: str, *arguments: Any) -> Any:
    """Call a function that first counts its `kind`s and then gives them. Items last as long as the array."""
    count = ffi.new("uint32_t*")
    call(function, *arguments, count, NULL)
    items = ffi.new(f"{kind}[]", count[0])
    call(function, *arguments, count, items)
    return items


def chained(*structures: Any) -> Any:
    """The first structure, with the others behind it. The caller keeps them all alive."""
    for outer, inner in zip(structures, structures[1:], strict=False):
        outer.pNext = ffi.addressof(inner)
    return structures[0]


def extension(function: str, instance: Handle) -> Any:
    """A function that the loader does not export."""
    return ffi.cast(f"PFN_{function}", lib.vkGetInstanceProcAddr(instance, function.encode()))


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def _by_address(argument: Any) -> Any:
    is_structure = isinstance(argument, ffi.CData) and ffi.typeof(argument).kind == "struct"
    return ffi.addressof(argument) if is_structure else argument

"""Shows Khronos's validation layers what the kernels touch, under CROSSTIE_VULKAN_VALIDATE=1.

Synchronisation validation cannot follow buffer addresses, so alone it would pass any kernel. In this mode each argument
is also bound as a descriptor, which the shader mentions in a branch that it never takes.
"""

from collections.abc import Sequence

import vulkan as vk

from crosstie.backends.generator import Glsl
from crosstie.backends.vulkan.api import Handle, ffi, lib
from crosstie.backends.vulkan.memory import Place
from crosstie.backends.vulkan.queue import Queue

_NEVER = 999
"""The id of a specialisation constant that is left false."""


def set_layout(queue: Queue) -> Handle:
    bindings = [
        vk.VkDescriptorSetLayoutBinding(index, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, vk.VK_SHADER_STAGE_COMPUTE_BIT)
        for index in range(Glsl.max_arguments)
    ]
    flags = vk.VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR
    return queue.create("DescriptorSetLayout", vk.VkDescriptorSetLayoutCreateInfo(flags=flags, pBindings=bindings))


def watched(source: str, written: Sequence[bool]) -> str:
    """The shader, with a descriptor for each argument."""
    declarations = [
        f"layout(binding = {i}) {'' if writes else 'readonly '}buffer Watch{i} {{ uint word; }} watch{i};"
        for i, writes in enumerate(written)
    ]
    reads = " + ".join(f"watch{i}.word" for i in range(len(written)))
    stores = " ".join(f"watch{i}.word = seen;" for i, writes in enumerate(written) if writes)
    main = f"void main() {{ watched_main(); if (NEVER) {{ uint seen = {reads}; {stores} }} }}"
    never = f"layout(constant_id = {_NEVER}) const bool NEVER = false;"
    return "\n".join([source.replace("void main()", "void watched_main()"), *declarations, never, main])


def bind(queue: Queue, commands: Handle, layout: Handle, ranges: Sequence[tuple[Place, int]], idle: Place) -> None:
    """Ranges shrink to what a descriptor may cover. One that shrinks to nothing is shown as unused bytes at `idle`."""
    adapter, writes = queue.adapter, []
    for index, (place, nbytes) in enumerate(ranges):
        skipped = -place.offset % adapter.storage_alignment
        if nbytes - skipped < 4:
            place, skipped, nbytes = idle._replace(offset=idle.offset + index * adapter.storage_alignment), 0, 4
        size = min(nbytes - skipped, adapter.storage_range)
        info = vk.VkDescriptorBufferInfo(place.block.handle, place.offset + skipped, size)
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        writes.append(vk.VkWriteDescriptorSet(dstBinding=index, descriptorType=kind, pBufferInfo=[info]))
    name = "vkCmdPushDescriptorSetKHR"
    push = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(queue.device, name.encode()))
    push(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, len(writes), writes)

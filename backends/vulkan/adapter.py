"""Finds the physical devices, asks what each can do, and opens one with the features that the kernels use."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import vulkan as vk

from crosstie import DeviceError, DeviceUnavailable
from crosstie.backends import system
from crosstie.backends.dtypes import f16
from crosstie.backends.generator import MatrixUnit
from crosstie.backends.vulkan.api import NULL, Handle, call, chained, create, extension, ffi, listed, text
from crosstie.backends.vulkan.instance import create_instance, validating
from crosstie.backends.vulkan.matrices import KERNELS

OPTIONAL_FEATURES = (
    "subgroups",
    "storage8",
    "storage16",
    "integer_dot",
    "int64",
    "float64",
    "cooperative_matrix",
    "bfloat16",
)
_VULKAN_1_2, _VULKAN_1_3 = vk.VK_MAKE_VERSION(1, 2, 0), vk.VK_MAKE_VERSION(1, 3, 0)
_MATRIX_EXTENSION, _BUDGET_EXTENSION = "VK_KHR_cooperative_matrix", "VK_EXT_memory_budget"
_PUSH_EXTENSION = "VK_KHR_push_descriptor"
_BFLOAT_EXTENSION, _BFLOAT_NUMBER = "VK_KHR_shader_bfloat16", 1000141000
"""The number is that of its structure of features, and of its type of component."""
_SUBSET_EXTENSION = "VK_KHR_portability_subset"
"""A device that offers it, as MoltenVK's does, must be opened with it."""
_SUBGROUP_OPERATIONS = (
    vk.VK_SUBGROUP_FEATURE_BASIC_BIT | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
)
_PREFERRED_TYPES = (
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
)


def how_to_get_a_driver() -> str:
    return "install your GPU's Vulkan driver (" + system.how_to_install("vulkan", "from its maker") + ")"


@dataclass(frozen=True)
class Adapter:
    """A physical device."""

    handle: Handle
    name: str
    driver: str
    vendor: int
    identity: str
    """Changes whenever a stored pipeline stops being valid."""
    kind: int
    version: int
    extensions: frozenset[str]
    features: frozenset[str]
    """Those of OPTIONAL_FEATURES that it has, less those that the user switched off."""
    subgroup_size: int
    """The size that pipelines are held to, where `subgroups` is among the features."""
    chooses_subgroup_size: bool
    matrix_unit: MatrixUnit | None
    """How it multiplies f16 into f32, where `cooperative_matrix` is. Intel's matrices have 8 rows, and others' 16."""
    queue_family: int
    timestamp_bits: int
    timestamp_seconds: float
    max_allocation: int
    push_bytes: int
    max_group_size: int
    shared_bytes: int
    memory_types: tuple[tuple[int, int], ...]
    """The property flags and the heap of each."""
    heaps: tuple[int, ...]
    storage_alignment: int
    storage_range: int
    validated: bool

    @property
    def software(self) -> bool:
        return bool(self.kind == vk.VK_PHYSICAL_DEVICE_TYPE_CPU)

    @property
    def lavapipe(self) -> bool:
        """Some of its releases have faults that are worked round, such as the one in `loops.py`."""
        return self.driver.startswith("llvmpipe")

    @property
    def integrated(self) -> bool:
        return bool(self.kind == vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU)

    @property
    def usable_heaps(self) -> tuple[int, ...]:
        """In the order in which they are filled. Only an integrated GPU reads every heap about as fast as its own."""
        local = {heap for flags, heap in self.memory_types if flags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT}
        heaps = sorted({heap for _, heap in self.memory_types}, key=lambda heap: (heap not in local, -self.heaps[heap]))
        return tuple(heaps if self.integrated else heaps[:1])

    @property
    def shares_host_memory(self) -> bool:
        """With several heaps, an integrated GPU may have memory set aside that the host does not count as its own."""
        return self.software or (self.integrated and len(self.heaps) == 1)

    @property
    def submission_operations(self) -> float:
        """The arithmetic that one submission may hold. Drivers reset a GPU after as little as 2 seconds in one."""
        if self.software:
            return math.inf
        if self.integrated:
            return 5e10
        return 1e13 if "cooperative_matrix" in self.features else 2e11

    def unclaimed_bytes(self) -> int | None:
        """What this process could still allocate beside other programs, where the driver tells."""
        if _BUDGET_EXTENSION not in self.extensions:
            return None
        memory, budget = vk.VkPhysicalDeviceMemoryProperties2(), vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        call("vkGetPhysicalDeviceMemoryProperties2", self.handle, chained(memory, budget))
        return sum(max(int(budget.heapBudget[heap] - budget.heapUsage[heap]), 0) for heap in self.usable_heaps)

    def open(self) -> Handle:
        matrices = "cooperative_matrix" in self.features
        structures = [
            vk.VkPhysicalDeviceVulkan11Features(storageBuffer16BitAccess="storage16" in self.features),
            vk.VkPhysicalDeviceVulkan12Features(
                timelineSemaphore=True,
                bufferDeviceAddress=True,
                storageBuffer8BitAccess="storage8" in self.features,
                shaderFloat16=matrices,
                vulkanMemoryModel=matrices,
                vulkanMemoryModelDeviceScope=matrices,
            ),
        ]
        if self.version >= _VULKAN_1_3:
            structures.append(
                vk.VkPhysicalDeviceVulkan13Features(
                    subgroupSizeControl="subgroups" in self.features,
                    computeFullSubgroups="subgroups" in self.features,
                    shaderIntegerDotProduct="integer_dot" in self.features,
                )
            )
        extensions = [*self.extensions & {_BUDGET_EXTENSION, _SUBSET_EXTENSION}, *[_PUSH_EXTENSION] * self.validated]
        if matrices:
            structures.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True))
            extensions.append(_MATRIX_EXTENSION)
        if matrices and "bfloat16" in self.features:
            structures.append(_bfloat_features(wanted=True))
            extensions.append(_BFLOAT_EXTENSION)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.queue_family, pQueuePriorities=[1.0])
        wide = vk.VkPhysicalDeviceFeatures(
            shaderInt64="int64" in self.features, shaderFloat64="float64" in self.features
        )
        info = vk.VkDeviceCreateInfo(
            pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions, pEnabledFeatures=[wide]
        )
        return create("vkCreateDevice", "VkDevice", self.handle, chained(info, *structures), NULL)


def find_adapters() -> list[Adapter]:
    """Those that can run the kernels, discrete ones first and software ones last."""
    switched_off = _switched_off()
    try:
        instance = create_instance()
        handles = list(listed("vkEnumeratePhysicalDevices", "VkPhysicalDevice", instance))
    except DeviceError as error:
        raise DeviceUnavailable(f"{error}; {how_to_get_a_driver()}") from None
    found = [_describe(instance, handle, switched_off) for handle in handles]
    adapters = [each for each in found if isinstance(each, Adapter)]
    if not adapters:
        raise DeviceUnavailable(f"{'; '.join(map(str, found)) or 'no driver has a device'}; {how_to_get_a_driver()}")
    return sorted(adapters, key=lambda adapter: _PREFERRED_TYPES.index(adapter.kind))


def _switched_off() -> set[str]:
    names = set(os.environ.get("CROSSTIE_VULKAN_WITHOUT", "").replace(",", " ").lower().split())
    if unknown := sorted(names - set(OPTIONAL_FEATURES)):
        raise DeviceUnavailable(f"CROSSTIE_VULKAN_WITHOUT names {unknown[0]!r}; use {', '.join(OPTIONAL_FEATURES)}")
    return names


def queue_family(flags: Sequence[int]) -> int | None:
    """One without graphics, so that long work does not hold up the desktop. It also starts a submission sooner."""
    computing = [index for index, each in enumerate(flags) if each & vk.VK_QUEUE_COMPUTE_BIT]
    alone = [index for index in computing if not flags[index] & vk.VK_QUEUE_GRAPHICS_BIT]
    return next(iter(alone + computing), None)


def _describe(instance: Handle, handle: Handle, switched_off: set[str]) -> Adapter | str:
    """The adapter, or why it cannot be used."""
    basics = create("vkGetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle)
    name, limits, version = text(basics.deviceName), basics.limits, basics.apiVersion
    if version < _VULKAN_1_2:
        return f"{name} is older than Vulkan 1.2"
    offered = listed("vkEnumerateDeviceExtensionProperties", "VkExtensionProperties", handle, NULL)
    extensions = frozenset(text(each.extensionName) for each in offered)

    def ask(question: str, kind: str, known: bool = True) -> Any:
        """One structure of "Features" or "Properties". It stays zero where the driver does not know it."""
        answer = getattr(vk, f"VkPhysicalDevice{kind}")()
        if known:
            head = getattr(vk, f"VkPhysicalDevice{question}2")()
            call(f"vkGetPhysicalDevice{question}2", handle, chained(head, answer))
        return answer

    has10 = create("vkGetPhysicalDeviceFeatures", "VkPhysicalDeviceFeatures", handle)
    has11, has12 = ask("Features", "Vulkan11Features"), ask("Features", "Vulkan12Features")
    is11, is12 = ask("Properties", "Vulkan11Properties"), ask("Properties", "Vulkan12Properties")
    has13 = ask("Features", "Vulkan13Features", version >= _VULKAN_1_3)
    is13 = ask("Properties", "Vulkan13Properties", version >= _VULKAN_1_3)
    families = listed("vkGetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle)
    family = queue_family([each.queueFlags for each in families])
    if family is None or not has12.bufferDeviceAddress:
        return f"{name} lacks {'a compute queue' if family is None else 'buffer device addresses'}"

    # AMD's GCN has one size, and so offers no choice of it.
    chooses_size = bool(is13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
    subgroups = (
        has13.subgroupSizeControl
        and has13.computeFullSubgroups
        and (chooses_size or is13.minSubgroupSize == is13.maxSubgroupSize)
        and is11.subgroupSupportedOperations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
        and "subgroups" not in switched_off
    )
    matrices = (
        subgroups
        and ask("Features", "CooperativeMatrixFeaturesKHR", _MATRIX_EXTENSION in extensions).cooperativeMatrix
        and is11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_VOTE_BIT
        and has12.shaderFloat16
        and has12.vulkanMemoryModelDeviceScope
        and has11.storageBuffer16BitAccess
        and "storage16" not in switched_off
    )
    subgroup_size = min(max(32, is13.minSubgroupSize), is13.maxSubgroupSize) if subgroups else 0
    halves = _matrix_units(instance, handle, vk.VK_COMPONENT_TYPE_FLOAT16_KHR, subgroup_size) if matrices else []
    unit = max(halves, key=lambda each: (each.square, each.rows, each.columns, each.depth), default=None)
    has_bfloats = unit and _has_bfloats(handle, extensions)
    bfloats = has_bfloats and unit in _matrix_units(instance, handle, _BFLOAT_NUMBER, subgroup_size)
    present = (
        subgroups,
        has12.storageBuffer8BitAccess,
        has11.storageBuffer16BitAccess,
        has13.shaderIntegerDotProduct,
        has10.shaderInt64,
        has10.shaderFloat64,
    )
    features = {feature for feature, there in zip(OPTIONAL_FEATURES, (*present, unit, bfloats), strict=True) if there}
    memory = create("vkGetPhysicalDeviceMemoryProperties", "VkPhysicalDeviceMemoryProperties", handle)
    types = memory.memoryTypes[0 : memory.memoryTypeCount]
    group_sizes = [limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]]
    if subgroups:
        group_sizes.append(subgroup_size * is13.maxComputeWorkgroupSubgroups)
    return Adapter(
        handle,
        name,
        driver=f"{text(is12.driverName)} {text(is12.driverInfo)}",
        vendor=basics.vendorID,
        identity=f"{basics.vendorID}:{basics.deviceID}:{basics.driverVersion}:{bytes(basics.pipelineCacheUUID).hex()}",
        kind=basics.deviceType,
        version=version,
        extensions=extensions,
        features=frozenset(features - switched_off),
        subgroup_size=subgroup_size,
        chooses_subgroup_size=chooses_size,
        matrix_unit=unit,
        queue_family=family,
        timestamp_bits=families[family].timestampValidBits,
        timestamp_seconds=limits.timestampPeriod * 1e-9,
        max_allocation=min(is11.maxMemoryAllocationSize, is13.maxBufferSize or is11.maxMemoryAllocationSize),
        push_bytes=min(limits.maxPushConstantsSize, 256),
        max_group_size=min(group_sizes),
        shared_bytes=limits.maxComputeSharedMemorySize,
        memory_types=tuple((each.propertyFlags, each.heapIndex) for each in types),
        heaps=tuple(each.size for each in memory.memoryHeaps[0 : memory.memoryHeapCount]),
        storage_alignment=limits.minStorageBufferOffsetAlignment,
        storage_range=limits.maxStorageBufferRange,
        validated=validating() and _PUSH_EXTENSION in extensions,
    )


def _bfloat_features(wanted: bool = False) -> Any:
    """The bindings lack this structure, so it borrows another of three flags: the type, dot products, and matrices."""
    flags = {"multiview": wanted, "multiviewTessellationShader": wanted}
    return vk.VkPhysicalDeviceMultiviewFeatures(sType=_BFLOAT_NUMBER, **flags)


def _has_bfloats(handle: Handle, extensions: frozenset[str]) -> bool:
    found = _bfloat_features()
    if _BFLOAT_EXTENSION in extensions:
        call("vkGetPhysicalDeviceFeatures2", handle, chained(vk.VkPhysicalDeviceFeatures2(), found))
    return bool(found.multiview and found.multiviewTessellationShader)


def _matrix_units(instance: Handle, handle: Handle, factors: int, lanes: int) -> list[MatrixUnit]:
    """One for each shape in which it multiplies this type of component into f32. The device adds bf16 to `dtypes`."""
    query = extension("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", instance)
    count = ffi.new("uint32_t*")
    query(handle, count, NULL)
    shapes = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [vk.VkCooperativeMatrixPropertiesKHR()] * count[0])
    query(handle, count, shapes)
    single = vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    return [
        MatrixUnit(shape.MSize, shape.NSize, shape.KSize, lanes, (f16,), KERNELS)
        for shape in shapes
        if (shape.AType, shape.BType, shape.CType, shape.ResultType) == (factors, factors, single, single)
        and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and {shape.MSize, shape.NSize, shape.KSize} <= {8, 16}
    ]

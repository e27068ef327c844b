"""The connection to the drivers, under Khronos's validation layers when CROSSTIE_VULKAN_VALIDATE=1."""

import functools
import os
from typing import Any

import vulkan as vk

from crosstie import DeviceError, DeviceUnavailable
from crosstie.backends.vulkan.api import NULL, Handle, create, extension, ffi, listed, text

_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"
_SEVERITIES = vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT
_objections: list[str] = []


def validating() -> bool:
    return os.environ.get("CROSSTIE_VULKAN_VALIDATE", "0") not in ("", "0")


def raise_objections() -> None:
    """What the layers have said since the last call is an error, so that a test cannot overlook it."""
    if _objections:
        first, count = _objections[0], len(_objections)
        _objections.clear()
        raise DeviceError(f"Vulkan's validation layers made {count} objections, the first being: {first}")


def create_instance() -> Handle:
    application = vk.VkApplicationInfo(pApplicationName="crosstie", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    # Unless it is asked for them, the loader hides drivers that lack a part of Vulkan, as MoltenVK does.
    offered = listed("vkEnumerateInstanceExtensionProperties", "VkExtensionProperties", NULL)
    extensions = [_PORTABILITY] if any(text(each.extensionName) == _PORTABILITY for each in offered) else []
    flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
    if not validating():
        info = vk.VkInstanceCreateInfo(flags=flags, pApplicationInfo=application, ppEnabledExtensionNames=extensions)
        return create("vkCreateInstance", "VkInstance", info, NULL)
    layers = listed("vkEnumerateInstanceLayerProperties", "VkLayerProperties")
    if all(text(layer.layerName) != _LAYER for layer in layers):
        raise DeviceUnavailable("CROSSTIE_VULKAN_VALIDATE needs Khronos's layers: apt install vulkan-validationlayers")
    checks = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    info = vk.VkInstanceCreateInfo(
        pNext=vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=checks),
        pApplicationInfo=application,
        ppEnabledLayerNames=[_LAYER],
        flags=flags,
        ppEnabledExtensionNames=[*extensions, "VK_EXT_validation_features", "VK_EXT_debug_utils"],
    )
    instance = create("vkCreateInstance", "VkInstance", info, NULL)
    listener = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=_SEVERITIES, messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
    )
    listener.pfnUserCallback = _callback()
    listen = extension("vkCreateDebugUtilsMessengerEXT", instance)
    listen(instance, ffi.addressof(listener), NULL, ffi.new("VkDebugUtilsMessengerEXT*"))
    return instance


@functools.cache
def _callback() -> Any:
    def note(severity: int, kind: int, data: Any, user: Any) -> int:
        _objections.append(text(data.pMessage))
        return 0

    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", note)

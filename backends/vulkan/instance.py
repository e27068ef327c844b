"""The connection to the drivers, under Khronos's validation layers when CROSSTIE_VULKAN_VALIDATE=1."""

import functools
import os
from typing import Any

import vulkan as vk

from crosstie import DeviceError, DeviceUnavailable
from crosstie.backends.vulkan.api import NULL, Handle, create, extension, ffi, listed, text

_LAYER = "VK_LAYER_KHRONOS_validation"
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
    if not validating():
        return create("vkCreateInstance", "VkInstance", vk.VkInstanceCreateInfo(pApplicationInfo=application), NULL)
    layers = listed("vkEnumerateInstanceLayerProperties", "VkLayerProperties")
    if all(text(layer.layerName) != _LAYER for layer in layers):
        raise DeviceUnavailable("CROSSTIE_VULKAN_VALIDATE needs Khronos's layers: apt install vulkan-validationlayers")
    checks = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    info = vk.VkInstanceCreateInfo(
        pNext=vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=checks),
        pApplicationInfo=application,
        ppEnabledLayerNames=[_LAYER],
        ppEnabledExtensionNames=["VK_EXT_validation_features", "VK_EXT_debug_utils"],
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

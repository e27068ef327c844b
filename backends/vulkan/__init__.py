"""The `vulkan` backend: compute shaders in GLSL, on any Vulkan 1.2 device that has buffer addresses."""

from crosstie import DeviceUnavailable, hookimpl
from crosstie.backends import Backend, Device


def _devices() -> list[Device]:
    try:
        import vulkan  # noqa: F401
    except ImportError:
        raise DeviceUnavailable("the vulkan package is missing: pip install 'crosstie[vulkan]'") from None
    except OSError:
        raise DeviceUnavailable(
            "the Vulkan loader is missing: install your GPU's driver (on Debian or Ubuntu, also apt install libvulkan1)"
        ) from None
    from crosstie.backends.vulkan.adapter import find_adapters
    from crosstie.backends.vulkan.device import VulkanDevice
    from crosstie.backends.vulkan.glslang import Glslang

    adapters, compiler = find_adapters(), Glslang.find()
    return [VulkanDevice(index, adapter, compiler) for index, adapter in enumerate(adapters)]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("vulkan", _devices, contract=2, priority=60, needs_gpu=True)]

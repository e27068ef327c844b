"""The `vulkan` backend: compute shaders in GLSL, on any Vulkan 1.2 device that has buffer addresses."""

from crosstie import DeviceUnavailable, hookimpl
from crosstie.backends import Backend, Device, system


def _devices() -> list[Device]:
    try:
        import vulkan  # noqa: F401
    except ImportError:
        raise DeviceUnavailable(f"the vulkan package is missing; run `{system.install_command('vulkan')}`") from None
    except OSError:
        remedy = system.how_to_install("vulkan", "your GPU's driver, from its maker")
        raise DeviceUnavailable(f"the Vulkan loader is missing; get it with {remedy}") from None
    from crosstie.backends.vulkan.adapter import find_adapters
    from crosstie.backends.vulkan.device import VulkanDevice
    from crosstie.backends.vulkan.glslang import Glslang

    adapters, compiler = find_adapters(), Glslang.find()
    return [VulkanDevice(index, adapter, compiler) for index, adapter in enumerate(adapters)]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("vulkan", _devices, contract=2, priority=60, needs_gpu=True)]

"""onnxruntime's providers, as names for devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import crosstie as ct

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
_SUFFIX = "ExecutionProvider"
_SPELLINGS = {"cpu": "CPU", "cuda": "CUDA", "openvino": "OpenVINO", "opencl": "OpenCL"}
_TUNING = {
    "arena_extend_strategy",
    "cache_dir",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
}


def provider_of(device: ct.Device) -> str:
    return _SPELLINGS.get(device.backend, device.backend.title()) + _SUFFIX


def get_available_providers() -> list[str]:
    """One for each backend that has a device: first the default device's, and last those that only emulate one."""
    present = [each.device for each in ct.devices() if each.device and each.backend != "reference"]
    ordered = [ct.find_device(), *sorted(present, key=lambda device: device.info.software)]
    return list(dict.fromkeys(map(provider_of, ordered)))


def get_device() -> str:
    """Scripts take "GPU" to mean that they can ask for CUDA."""
    return "GPU" if _is_present("cuda") else "CPU"


def _is_present(backend: str) -> bool:
    try:
        ct.find_device(backend)
    except ct.DeviceUnavailable:
        return False
    return True


def chosen_device(
    providers: Providers, provider_options: Sequence[Mapping[str, Any]] | None
) -> tuple[ct.Device, dict[str, Any]]:
    """That of the first provider that is present, and those of its settings that have no effect."""
    listed = [providers] if isinstance(providers, str) else providers
    pairs = [(each, {}) if isinstance(each, str) else each for each in listed]
    if provider_options:
        if len(provider_options) != len(pairs) or any(settings for _, settings in pairs):
            raise ct.DeviceUnavailable("provider_options needs a dict for each provider, and providers only names")
        pairs = [(name, settings) for (name, _), settings in zip(pairs, provider_options, strict=True)]
    for name, settings in pairs:
        backend = name.removesuffix(_SUFFIX).lower()
        if not (name.endswith(_SUFFIX) and _is_present(backend)):
            continue
        unused = {key: value for key, value in settings.items() if key != "device_id"}
        if refused := sorted(unused.keys() - _TUNING):
            raise ct.DeviceUnavailable(f"{name} has onnxruntime's settings {refused}; name a device with device=")
        return ct.find_device(f"{backend}:{settings['device_id']}" if "device_id" in settings else backend), unused
    raise ct.DeviceUnavailable(f"no device here stands for the providers {providers}; name one with device=")

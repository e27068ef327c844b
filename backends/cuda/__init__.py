"""The `cuda` backend: NVIDIA GPUs, with kernels compiled by NVRTC and replayed as one graph."""

from crosstie import DeviceUnavailable, hookimpl
from crosstie.backends import Backend, Device


def _devices() -> list[Device]:
    try:
        from crosstie.backends.cuda.device import open_devices
    except ImportError as error:
        remedy = "install an NVIDIA driver" if "libcuda" in str(error) else "install crosstie[cuda]"
        raise DeviceUnavailable(f"{error}; {remedy}") from None
    return [*open_devices()]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("cuda", _devices, contract=2, priority=100)]

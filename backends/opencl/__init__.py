"""The `opencl` backend: the generator's kernels in OpenCL C 1.2, through pyopencl."""

from crosstie import DeviceUnavailable, hookimpl
from crosstie.backends import Backend, Device, system


def _devices() -> list[Device]:
    try:
        from crosstie.backends.opencl.device import open_devices
    except ImportError as error:
        raise DeviceUnavailable(f"{error}; run `{system.install_command('opencl')}`") from None
    return [*open_devices()]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("opencl", _devices, contract=2, priority=50, needs_gpu=True)]

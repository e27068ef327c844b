"""The `cuda` backend: NVIDIA GPUs, with kernels compiled by NVRTC and replayed as one graph."""

from crosstie import DeviceUnavailable, hookimpl
from crosstie.backends import Backend, Device, system

_WITHOUT_A_COMPILER = "conda install -c conda-forge pycuda cuda-bindings=12 cuda-nvrtc=12"


def _devices() -> list[Device]:
    try:
        from crosstie.backends.cuda.device import open_devices
    except ImportError as error:
        if "libcuda" in str(error):
            raise DeviceUnavailable(f"{error}; install an NVIDIA driver") from None
        raise DeviceUnavailable(
            f"{error}; with the CUDA toolkit and a C++ compiler, run `{system.install_command('cuda')}`; "
            f"without them, in a conda environment, run `{_WITHOUT_A_COMPILER}`"
        ) from None
    return [*open_devices()]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("cuda", _devices, contract=2, priority=100)]

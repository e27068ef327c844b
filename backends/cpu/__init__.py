"""The `cpu` backend, which is the default device: C that is compiled at run time, on a pool of threads."""

from crosstie import hookimpl
from crosstie.backends import Backend, Device


def _devices() -> list[Device]:
    from crosstie.backends.cpu.device import CpuDevice

    return [CpuDevice()]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("cpu", _devices, contract=2, priority=10, stands_in=True)]

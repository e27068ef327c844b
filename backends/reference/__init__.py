"""The `reference` backend: every op in numpy, in float64. It is slow, and is what other devices are judged by."""

from crosstie import hookimpl
from crosstie.backends import Backend, Device


def _devices() -> list[Device]:
    from crosstie.backends.reference.device import ReferenceDevice

    return [ReferenceDevice()]


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("reference", _devices, contract=2, stands_in=True)]

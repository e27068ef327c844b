"""The `abacus` backend. crosstie imports this module on every run, so the rest waits until a device is wanted."""

import crosstie as ct
from crosstie.backends import Backend, Device


def _devices() -> list[Device]:
    """Import the vendor's library here. If it or the hardware is missing, raise `ct.DeviceUnavailable`."""
    from crosstie_abacus.device import AbacusDevice

    return [AbacusDevice(index=0)]


@ct.hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("abacus", _devices, contract=1)]

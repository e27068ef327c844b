"""The `sliderule` backend. crosstie imports this module on every run, so the rest waits until a device is wanted."""

import crosstie as ct
from crosstie.backends import Backend, Device


def _devices() -> list[Device]:
    """Import the vendor's library here. If it or the hardware is missing, raise `ct.DeviceUnavailable`."""
    from crosstie_sliderule.device import SlideruleDevice

    return [SlideruleDevice(index=0)]


@ct.hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("sliderule", _devices, contract=2)]

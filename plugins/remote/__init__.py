"""Devices on the nodes of a Ray cluster, as `ray:0`, `ray:1` and so on. The cluster must be trusted."""

import os

from crosstie.core.contract.device import Backend, Device
from crosstie.core.errors import DeviceUnavailable
from crosstie.core.hooks import hookimpl
from crosstie.core.system import install_command
from crosstie.plugins.remote.cluster import on_every_device

__all__ = ["on_every_device"]


def _devices() -> list[Device]:
    address = os.environ.get("CROSSTIE_RAY_ADDRESS", "").strip()
    if not address:
        raise DeviceUnavailable(
            f"run `{install_command('ray')}`, and set CROSSTIE_RAY_ADDRESS to a Ray cluster's HOST:PORT"
        )
    from crosstie.plugins.remote.device import open_devices

    return open_devices(address, os.environ.get("CROSSTIE_RAY_DEVICES", "").replace(",", " ").split())


@hookimpl
def crosstie_backends() -> list[Backend]:
    return [Backend("ray", _devices, contract=2)]

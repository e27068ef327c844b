"""An outside backend, `planted`, with the fault that PLANTED_FAULT names and the driver that PLANTED_DRIVER names."""

import os
from dataclasses import replace

import crosstie as ct
from crosstie.core.contract.device import Backend

DESCRIPTION = "<b>[red]Card[/] & \x1b[2J co</b>"


def open_device():
    from tests.conformance.faults import FAULTS
    from tests.conformance.planted import Good

    name = os.environ.get("PLANTED_FAULT")
    device = Good()
    device.fault = FAULTS[name] if name else None
    device.info = replace(device.info, description=DESCRIPTION, driver=os.environ.get("PLANTED_DRIVER", "1"))
    return device


@ct.hookimpl
def crosstie_backends():
    return [Backend("planted", lambda: [open_device()], contract=1)]

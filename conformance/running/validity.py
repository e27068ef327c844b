"""Tells a device's failure from a promise whose parameters no device could satisfy."""

from dataclasses import replace

from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.backends.simulated.device import ASYNCHRONOUS
from crosstie.conformance.errors import Declined
from crosstie.conformance.harness.catalogue import Case
from crosstie.conformance.harness.driven import Rig
from crosstie.core.errors import OutOfMemory


def mistake_in(case: Case) -> str:
    """How the case fails on a faultless device. Empty if it does not, and for the listed cases, which are trusted."""
    family = case.family
    listed = [*family.quick, *(() if callable(family.rest) else family.rest)]
    if not listed or any(family.case(each).id == case.id for each in listed):
        return ""
    device = SimulatedDevice(Simulation(1), "faultless", replace(ASYNCHRONOUS, batch_invariance=True, replay=True))
    try:
        family.function(Rig(device, case.rng(), (), lambda tags: None), **case.parameters)
    except (Declined, OutOfMemory, MemoryError):
        return ""
    except Exception as error:
        return f"a faultless device fails it too: {error}"
    return ""

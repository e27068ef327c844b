"""Tests on devices that a machine may lack.

An absent device skips its tests, unless its backend is listed in CROSSTIE_REQUIRE_DEVICES (as in `cpu,vulkan`).
"""

import os

import pytest

import crosstie as ct

BACKENDS = ("reference", "cpu", "cuda", "opencl", "vulkan", "openvino")


def require_device(name):
    """The device, or a skip that says why it is absent."""
    try:
        return ct.find_device(name)
    except ct.DeviceUnavailable as error:
        reason = str(error)
    required = os.environ.get("CROSSTIE_REQUIRE_DEVICES", "").replace(",", " ").split()
    if name in required or name.partition(":")[0] in required:
        pytest.fail(f"CROSSTIE_REQUIRE_DEVICES asks for {name}, but {reason}", pytrace=False)
    pytest.skip(reason)


def require_feature(present, reason):
    """Skip a test that the driver is too old for, unless CROSSTIE_REQUIRE_FEATURES is set."""
    if not present:
        (pytest.fail if os.environ.get("CROSSTIE_REQUIRE_FEATURES") else pytest.skip)(reason)


def on_devices(*names, slow=()):
    """Run a test once per device name, given as `device`; by default on all backends. `-k cuda` picks one.

    The runs on the devices in `slow` get that mark.
    """
    runs = [
        pytest.param(name, id=name, marks=[pytest.mark.needs_device(name), *[pytest.mark.slow] * (name in slow)])
        for name in dict.fromkeys((*(names or BACKENDS), *slow))
    ]
    return pytest.mark.parametrize("device", runs)

"""Vulkan devices of the tests' own, which they may break or reshape without harm to the registered one."""

from dataclasses import replace

from tests.support.devices import require_device

DISCRETE_GPU = 2


def private_device(index=100, **changes):
    found = require_device("vulkan")
    return type(found)(index, replace(found.adapter, **changes), found.compiler)


def gpu_shaped_device():
    """The launch shapes of a GPU, on whatever device there is."""
    return private_device(kind=DISCRETE_GPU)

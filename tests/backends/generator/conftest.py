import functools

import pytest

from tests.backends.generator.hosted import HostedC
from tests.backends.vulkan.devices import gpu_shaped_device
from tests.support.devices import require_device

OPENERS = {"c": HostedC, "opencl": lambda: require_device("opencl"), "glsl": gpu_shaped_device}
GROUPED = [pytest.param(name, marks=pytest.mark.slow) for name in ("opencl", "glsl")]


@functools.cache
def _open(name):
    return OPENERS[name]()


@pytest.fixture(params=["c", *GROUPED])
def device(request):
    return _open(request.param)


@pytest.fixture(params=GROUPED)
def grouped_device(request):
    return _open(request.param)

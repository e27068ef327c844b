import functools
from dataclasses import replace

import pytest

from tests.backends.generator.hosted import HostedC
from tests.support.devices import require_device


@functools.cache
def _device(name):
    if name == "c":
        return HostedC()
    found = require_device("opencl")
    if name == "opencl":
        return found
    # The launch shapes of a GPU, on whatever OpenCL device there is.
    target = replace(found.generator.target, threads=128, software=False, units=4)
    return type(found)(found.index + 100, found.handle, target)


@pytest.fixture(params=["c", *(pytest.param(name, marks=pytest.mark.slow) for name in ("opencl", "opencl-gpu-shapes"))])
def device(request):
    return _device(request.param)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in ("opencl", "opencl-gpu-shapes")])
def grouped_device(request):
    return _device(request.param)

import numpy as np
import pytest

import crosstie as ct
from tests.support.devices import require_device


@pytest.fixture(autouse=True)
def device():
    return require_device("openvino")


@pytest.fixture
def on_both():
    """Run a function on OpenVINO and on the reference. Gives the results, then the state, of each."""

    def run(function, *arguments, state=(), **options):
        sides = []
        for name in ("openvino", "reference"):
            arrays = [ct.asarray(*each, device=name) for each in state]
            results = ct.jit(function, name, strict=True, **(options if name == "openvino" else {}))(
                *arrays, *arguments
            )
            sides.append([np.asarray(each) for each in (*results, *arrays)])
        return zip(*sides, strict=True)

    return run


@pytest.fixture
def compiled(device, monkeypatch):
    """Every model that the device compiles during the test."""
    models, core = [], device._core

    class Recorder:
        get_property = core.get_property

        def compile_model(self, *arguments):
            models.append(core.compile_model(*arguments))
            return models[-1]

    monkeypatch.setattr(device, "_core", Recorder())
    return models

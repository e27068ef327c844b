"""What a built-in backend declares must pass. Being disabled does not excuse it; only a waiver does."""

import pytest

from tests.support.devices import BACKENDS, on_devices


@pytest.mark.slow
@on_devices(*(name for name in BACKENDS if name != "reference"))
def test_the_whole_suite(device, conform):
    status, out, err = conform("--device", device)
    assert status == 0, out + err

import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from tests.support.browser import browser  # noqa: F401  (a fixture)
from tests.support.devices import require_device

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_device(*names): skip, with the reason, unless these devices are present")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    os.environ.setdefault("CROSSTIE_CHECK", "0")
    if not os.environ.get("CROSSTIE_CACHE"):
        folder = os.environ["CROSSTIE_CACHE"] = tempfile.mkdtemp(prefix="crosstie-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs_device"):
        for name in mark.args:
            require_device(name)

import pytest

import crosstie as ct
from crosstie.core.device import Backend
from crosstie.core.registry import registry


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, so that no test sees another's certificates."""
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def install():
    """Registers devices as a backend for the length of a test, in this process only."""
    plugins = []

    def install(*devices):
        backend = Backend(devices[0].backend, lambda: devices, contract=1)

        class Plugin:
            @ct.hookimpl
            def crosstie_backends(self):
                return [backend]

        plugins.append(Plugin())
        registry().register(plugins[-1])

    yield install
    for plugin in plugins:
        registry().unregister(plugin)

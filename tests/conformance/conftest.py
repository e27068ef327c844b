import os
from pathlib import Path

import pytest

import crosstie as ct
from crosstie.core.contract.device import Backend
from crosstie.core.registry import registry
from crosstie.plugins.cli.main import main
from tests.conformance.planted import Good
from tests.conformance.planted_plugin import open_device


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


@pytest.fixture
def planted(cache, tmp_path, monkeypatch, install):
    """Installs the backend of planted_plugin.py here and in child processes. Gives a function that sets its fault."""
    folder = tmp_path / "site" / "planted-1.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: planted\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[crosstie]\nplanted = tests.conformance.planted_plugin\n")
    registry()
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (folder.parent, Path(__file__).parents[2]))))
    device = open_device()
    install(device, Good(device.simulation))

    def plant(fault="", driver="1"):
        monkeypatch.setenv("PLANTED_FAULT", fault)
        monkeypatch.setenv("PLANTED_DRIVER", driver)
        fresh = open_device()
        device.fault, device.info = fresh.fault, fresh.info
        return device

    return plant


@pytest.fixture
def conform(capsys):
    """Runs `crosstie conform` in this process. Gives the status, standard output and standard error."""

    def conform(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["conform", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    return conform

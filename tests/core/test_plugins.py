import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core import cache
from crosstie.core.contract.device import Backend
from crosstie.core.registry import registry
from crosstie.core.system import processor

PLUGINS = {
    "broken": "raise ImportError('libabacus.so is missing')",
    "quits": "raise SystemExit(3)",
    "misspelt": "import crosstie as ct\n@ct.hookimpl\ndef crosstie_backends(colour): return []",
    "future": "import crosstie as ct\nfrom crosstie.backends import Backend\n"
    "@ct.hookimpl\ndef crosstie_backends(): return [Backend('future', list, contract=99, priority=999)]",
}


def test_a_bad_plugin_is_listed_with_its_reason_and_harms_nothing_else(tmp_path):
    (tmp_path / "bad-1.dist-info").mkdir()
    (tmp_path / "bad-1.dist-info/METADATA").write_text("Name: bad\nVersion: 1\n")
    entries = "".join(f"{name} = plugin_{name}\n" for name in PLUGINS)
    (tmp_path / "bad-1.dist-info/entry_points.txt").write_text(f"[crosstie]\n{entries}")
    for name, source in PLUGINS.items():
        (tmp_path / f"plugin_{name}.py").write_text(source)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "crosstie", "devices", "--json"]
    listed = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    reasons = {each["name"]: each["reason"] for each in listed}
    assert reasons["cpu:0"] == ""
    assert "libabacus.so is missing" in reasons["broken"] and "SystemExit" in reasons["quits"]
    assert "colour" in reasons["misspelt"] and "contract 99" in reasons["future"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("tpu", "no device 'tpu'.*cpu"), ("cpu:7", "cpu has cpu:0"), ("cpu,cpu:0", "each device once")],
)
def test_a_wrong_device_name_gets_the_right_ones(name, message):
    with pytest.raises(ct.DeviceUnavailable, match=message):
        ct.jit(ct.exp, name)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_cache_entry_is_rebuilt(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    assert [cache.cached("kind", "key", lambda data=data: data) for data in (b"one", b"two")] == [b"one", b"one"]
    (entry,) = (tmp_path / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("kind", "key", lambda: b"three") == b"three" == cache.lookup("kind", "key")


def test_a_reader_never_sees_part_of_an_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))

    def store_and_read(number):
        cache.store("kind", "key", bytes([number]) * 100_000)
        return cache.lookup("kind", "key")

    with ThreadPoolExecutor(4) as pool:
        assert all(data and len(set(data)) == 1 for data in pool.map(store_and_read, range(60)))


@pytest.mark.parametrize("gpu_file", [False, True])
def test_a_gpu_backend_is_opened_for_the_default_only_where_a_gpu_shows(monkeypatch, tmp_path, gpu_file):
    card, opened = ReferenceDevice(), []
    backends = [
        Backend("card", lambda: opened.append("card") or [card], contract=1, priority=2, needs_gpu=True),
        Backend("plain", lambda: [ReferenceDevice()], contract=1, priority=1),
    ]
    monkeypatch.setattr(registry(), "backends", lambda: backends)
    monkeypatch.setattr(processor, "_GPU_FILES", [f"{tmp_path}/card*"])
    (tmp_path / ("card0" if gpu_file else "null")).touch()
    assert (ct.find_device() is card, opened) == (gpu_file, ["card"] * gpu_file)
    assert ct.find_device("card") is card


def test_a_listed_device_can_be_asked_for():
    assert all(ct.find_devices(each) == (each.device,) for each in ct.devices() if each.backend == "cpu")

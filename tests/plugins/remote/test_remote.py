import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
from crosstie.plugins.remote import on_every_device
from crosstie.plugins.remote.cluster import connect
from crosstie.plugins.remote.device import open_devices

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "CROSSTIE_THREADS": "1"}


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray", reason="the ray extra is not installed")
        command = [sys.executable, Path(__file__).with_name("local_cluster.py")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
            yield next(line for line in cluster.stdout if line.startswith("address ")).split()[1]
            ray.shutdown()


def crosstie(*arguments, address):
    command = [sys.executable, "-m", "crosstie", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CROSSTIE_RAY_ADDRESS": address})
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return json.loads(done.stdout)


def two_layers(devices):
    weights = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    loads = []
    constants = [ct.lazy_constant(lambda w=w: loads.append(w) or w, w.shape, ct.f32) for w in weights]
    total = ct.zeros((1, 64), device=devices[1])

    def step(x, bias):
        for device, weight in zip(devices, constants, strict=True):
            with ct.on(device):
                x = ct.tanh(ct.linear(x, weight) + bias)
        total[...] += x
        return x

    return ct.jit(step, devices), weights, loads, total


def test_without_an_address_nothing_is_contacted(monkeypatch):
    monkeypatch.delenv("CROSSTIE_RAY_ADDRESS", raising=False)
    with pytest.raises(ct.DeviceUnavailable, match="CROSSTIE_RAY_ADDRESS"):
        ct.find_device("ray")


@pytest.mark.slow
def test_a_wrong_address_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pytest.importorskip("ray", reason="the ray extra is not installed")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ct.DeviceUnavailable, match="no Ray cluster answers"):
            connect(f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(ct.DeviceUnavailable, match="HOST:PORT"):
        connect("head")


@pytest.mark.slow
def test_a_step_costs_one_round_trip_a_partition_and_sends_weights_once(address):
    devices = open_devices(address, ["cpu"])
    step, weights, loads, total = two_layers(devices)
    x, bias = np.full((2, 1, 64), 0.1, np.float32)
    step.submit(x, bias).result()
    before = [device.round_trips for device in devices]
    for _ in range(5):
        result = step.submit(x, bias).result()
    assert [device.round_trips for device in devices] == [trips + 5 for trips in before]
    assert len(loads) == 2
    np.testing.assert_allclose(result, np.tanh(np.tanh(x @ weights[0].T + bias) @ weights[1].T + bias), atol=1e-4)
    np.testing.assert_allclose(np.asarray(total), 6 * result, atol=1e-4)
    with pytest.raises(ct.OutOfMemory, match="ray:0"):
        devices[0].allocate(2**50)


@pytest.mark.slow
def test_a_killed_worker_is_a_lost_device(address):
    devices = open_devices(address, ["cpu"])
    step, *_ = two_layers(devices)
    x = np.ones((1, 64), np.float32)
    step.submit(x, x).result()
    os.kill(devices[1].process, signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(ct.DeviceError, match=r"ray:1 .* was lost"):
            step.submit(x, x).result()
    assert np.asarray(ct.ones(2, device=devices[0])).tolist() == [1, 1]


@pytest.mark.slow
def test_a_worker_that_dies_costs_only_its_own_device(address):
    def work(name):
        return os.kill(os.getpid(), signal.SIGKILL) if name == "reference" else ct.find_device(name).name

    outcomes = dict(on_every_device(address, work, ["reference", "cpu"]))
    assert len(outcomes) == 4
    for label, outcome in outcomes.items():
        assert isinstance(outcome, ct.DeviceLost) if label.startswith("reference") else outcome == "cpu:0"


@pytest.mark.slow
def test_smollm2_over_two_workers_gives_the_golden_tokens(address):
    golden = json.loads((Path(__file__).parents[2] / "data/smollm2-135m-greedy.json").read_text())
    case = golden["cases"][0]
    options = ("--device", "ray:0,ray:1", "--split", "1,1", "--temp", "0", "-n", "32", "--ignore-eos", "--strict")
    reply = crosstie("run", golden["model"], case["user"], *options, "--no-check", "--json", address=address)
    assert reply["ids"] == case["greedy_ids"]


@pytest.mark.slow
def test_a_remote_device_passes_the_quick_suite(address):
    (report,) = crosstie("conform", "--device", "ray:0", "--quick", "--json", address=address)
    assert report["counts"]["pass"] > 300 and not report["disabled"]


@pytest.mark.slow
def test_conform_collects_a_certificate_from_each_node(address, tmp_path):
    reports = crosstie("conform", "--ray", address, "--device", "cpu", "-k", "softmax", "--json", address=address)
    assert len({report["device"] for report in reports}) == 2
    assert all(report["counts"]["pass"] and not report["disabled"] for report in reports)

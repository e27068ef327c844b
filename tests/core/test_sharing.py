import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.core.jit import costs
from crosstie.core.planning import schedule

MB = 10**6


class Accelerator(SimulatedDevice):
    def __init__(self, memory_bytes):
        super().__init__(Simulation(), "fast", memory_bytes=memory_bytes)
        object.__setattr__(self.info, "software", False)


@pytest.fixture
def pair(monkeypatch):
    fast, host = Accelerator(100 * MB), ReferenceDevice("host")
    monkeypatch.setattr(costs, "weight_rate", {fast: 1e12, host: 1e10}.get)
    monkeypatch.setattr(costs, "product_rate", {fast: 1e14, host: 1e11}.get)
    monkeypatch.setattr(costs, "upload_rate", {fast: 1e10}.get)
    return fast, host


def test_the_faster_device_is_filled_first_whatever_the_order(pair):
    fast, host = pair
    assert ct.share_layers([10 * MB] * 4, [host, fast]) == (fast,) * 4
    assert ct.share_layers([10 * MB] * 12, [fast, host]) == (host,) * 3 + (fast,) * 9
    assert ct.share_layers([10 * MB] * 4, [fast, host], budgets={fast: 25 * MB}) == (host, host, fast, fast)


def test_a_model_that_fits_nowhere_is_refused_with_the_sizes(pair):
    fast, host = pair
    with pytest.raises(ct.OutOfMemory, match="needs 200.0 MB.*fast:0 has room for 90.0 MB"):
        ct.share_layers([10 * MB] * 20, [fast])
    with pytest.raises(ct.OutOfMemory, match="the split gives fast:0 100.0 MB"):
        ct.share_layers([10 * MB] * 20, [fast, host], [1, 1])


@pytest.mark.parametrize("split", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")]])
def test_a_senseless_split_is_refused(pair, split):
    with pytest.raises(ct.PlanError, match="split"):
        ct.share_layers([1] * 4, pair, split)


@given(layers=st.integers(1, 80), shares=st.lists(st.floats(0.01, 100), min_size=1, max_size=4))
def test_each_device_gets_one_run_within_a_layer_of_its_share(layers, shares):
    simulation = Simulation()
    devices = [SimulatedDevice(simulation) for _ in shares]
    placed = ct.share_layers([1] * layers, devices, shares)
    assert len(placed) == layers and list(placed) == sorted(placed, key=devices.index)
    for device, share in zip(devices, shares, strict=True):
        assert abs(placed.count(device) - layers * share / sum(shares)) < 1 + 1e-9


def test_a_measured_rate_is_kept_and_a_slow_first_one_is_not_final(monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    device, in_a_new_process = ct.find_device("cpu"), costs.weight_rate.__wrapped__
    for seconds in (1e6, None, 1e6):
        with monkeypatch.context() as busy:
            if seconds:
                busy.setattr(costs, "_product_seconds", lambda *_, seconds=seconds: seconds)
            last = in_a_new_process(device)
    monkeypatch.setattr(costs, "_product_seconds", None)
    assert in_a_new_process(device) == last > 1e3


def test_a_rate_on_many_threads_does_not_stand_for_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    device, rates = ct.find_device("cpu"), []
    for threads in (8, 1):
        monkeypatch.setenv("CROSSTIE_THREADS", str(threads))
        monkeypatch.setattr(costs, "_product_seconds", lambda *_, threads=threads: 1 / threads)
        rates.append(costs.weight_rate.__wrapped__(device))
    assert rates[0] == 8 * rates[1]


def test_neither_a_processors_caches_nor_a_gpus_latency_decide_which_is_faster(monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    gpu, host = Accelerator(10_000 * MB), ct.find_device("cpu")

    def seconds_a_layer(device, rows, layers=1):
        return 6e-6 + 50e-6 / layers if device is gpu else 30e-6 if layers <= 2 else 150e-6

    monkeypatch.setattr(costs, "_product_seconds", seconds_a_layer)
    monkeypatch.setattr(costs, "weight_rate", costs.weight_rate.__wrapped__)
    assert ct.share_layers([MB] * 2, [host, gpu]) == (gpu, gpu)


@pytest.mark.parametrize(("rows", "streams"), [(2, False), (12, False), (64, True)])
@pytest.mark.parametrize("sync", ["async", "blocking"])
def test_host_weights_stream_through_the_accelerator_where_that_pays(pair, monkeypatch, rows, streams, sync):
    fast, host = pair
    rng = np.random.default_rng(0)
    weights = [ct.constant(rng.normal(0, 0.1, (256, 256)), ct.f32) for _ in range(6)]
    monkeypatch.setattr(schedule, "MAX_STREAMED_BYTES", 2 * weights[0].nbytes)

    def function(x):
        with ct.on(host):
            for weight in weights:
                x = ct.tanh(ct.linear(x, weight))
        return x

    x = rng.normal(size=(rows, 256))
    step = ct.jit(function, [fast, host], stream_weights=True, sync=sync)
    pending = [step.submit(x) for _ in range(2)]
    for each in pending:
        np.testing.assert_array_equal(each.result(), ct.jit(function, host).submit(x).result())
    assert set(step.plan(x).summary()["devices"]) == {"fast:0" if streams else "host:0"}
    assert fast.info.memory_bytes - fast.free_memory() == streams * (2 * weights[0].nbytes + 4 * rows * 256 * 4)


def test_a_timeline_has_a_lane_for_each_device_and_the_bytes_of_each_kernel(tmp_path):
    def function(x):
        y = ct.softmax(x)
        with ct.on("reference"):
            return y + 1

    step = ct.jit(function, ["cpu", "reference"])
    with ct.timeline(tmp_path / "trace.json"):
        assert step.submit(np.ones(256, np.float32)).result()[0] == 1 + 1 / 256
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    kernels = {(lanes[e["tid"]], e["name"], e["args"]["bytes"]) for e in events if "kernel" in e["args"]}
    assert kernels == {("cpu:0", "softmax", 2048), ("reference:0", "map", 2048)}

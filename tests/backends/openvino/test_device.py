import json
import os
import subprocess
import sys

import numpy as np
import pytest

import crosstie as ct

# It stops before OpenVINO is imported unless the backend has opted out, and no request can leave it.
WITHOUT_NETWORK = """
import json, os, socket, sys, threading, urllib.request

requests = []

def record(*arguments, **options):
    requests.append(repr(arguments))
    raise OSError("recorded")

urllib.request.urlopen = socket.socket.connect = socket.getaddrinfo = record

def before_import(event, arguments):
    if event == "import" and arguments[0].startswith("openvino") and os.environ.get("OPENVINO_TELEMETRY_OPTOUT") != "1":
        print("telemetry is on at the import", file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(before_import)
import numpy as np, crosstie as ct
total = float(ct.jit(ct.sum, "openvino", check=False)(np.ones(3, "f4")))
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join(5)
print(json.dumps([total, requests]))
"""


def test_telemetry_is_off_before_the_import(tmp_path):
    kept = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH", "CROSSTIE_CACHE")}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_NETWORK],
        env=kept | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [3, []]
    assert not (tmp_path / "intel").exists()


def test_without_the_library_it_says_how_to_get_it():
    code = "import sys; sys.modules['openvino'] = None; import crosstie; crosstie.find_device('openvino')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert '"openvino>=' in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_process_exits_cleanly_while_a_daemon_thread_computes():
    code = """if True:
        import threading, time, crosstie as ct
        square, x = ct.jit(lambda x: x @ x, "openvino", check=False), ct.ones((256, 256), device="openvino")
        running = threading.Event()
        def work():
            while True:
                square(x)
                running.set()
        threading.Thread(target=work, daemon=True).start()
        running.wait()
        time.sleep(0.2)
    """
    for _ in range(5):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_an_exit_handler_that_waits_for_a_worker_does_not_hang():
    code = """if True:
        import atexit, threading, crosstie as ct
        last_job = threading.Event()
        atexit.register(lambda: (last_job.set(), worker.join()))
        double, x = ct.jit(lambda x: x * 2, "openvino", check=False), ct.ones(2, device="openvino")
        double(x)
        worker = threading.Thread(target=lambda: (last_job.wait(), double(x)), daemon=True)
        worker.start()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "while Python exits" in done.stderr


def test_it_is_not_the_default_device():
    assert ct.find_device().backend != "openvino"


def test_a_partition_is_one_model_with_stated_precisions(compiled):
    ct.jit(lambda x: ct.softmax(ct.rms_norm(x) @ x.T)[::-1] + 1, "openvino", strict=True)(np.ones((4, 8), "f4"))
    (model,) = compiled
    assert model.get_property("INFERENCE_PRECISION_HINT").to_string() == "f32"
    assert model.get_property("KV_CACHE_PRECISION").to_string() == "f16"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("Exception from src/core.cpp:1:\nno such layer", ct.DeviceError),
        ("Failed to allocate 9 bytes of memory", ct.OutOfMemory),
        ("ZE_RESULT_ERROR_DEVICE_LOST", ct.DeviceLost),
    ],
)
def test_its_errors_become_ours(device, monkeypatch, text, error):
    class Failing:
        get_property = device._core.get_property

        def compile_model(self, *arguments):
            raise RuntimeError(text)

    monkeypatch.setattr(device, "_lost", "")
    with (
        monkeypatch.context() as patch,
        pytest.raises(error, match=f"openvino:0 could not compile a model: {text.splitlines()[-1]}"),
    ):
        patch.setattr(device, "_core", Failing())
        ct.jit(ct.exp, device)(np.zeros(2, "f4"))
    if error is ct.DeviceLost:
        with pytest.raises(error):
            ct.jit(ct.exp, device)(np.zeros(2, "f4"))
    else:
        assert np.asarray(ct.jit(ct.exp, device)(np.zeros(2, "f4"))).tolist() == [1, 1]

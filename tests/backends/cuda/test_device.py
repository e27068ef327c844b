"""Memory, streams and errors, on a GPU or under the emulator."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.contract.device import Partition, Region
from crosstie.core.graph import Node, Storage, View
from crosstie.core.graph.dtypes import f32
from crosstie.core.ops import Copy
from tests.support.devices import on_devices

pytestmark = on_devices("cuda")


def test_memory_dropped_on_another_thread_comes_back(device):
    gpu = ct.find_device(device)
    nbytes = gpu.info.memory_bytes // 40
    for _ in range(50):
        thread = threading.Thread(target=[gpu.allocate(nbytes), gpu.pinned(64), gpu.record()].clear)
        thread.start()
        thread.join()
    assert gpu.free_memory() > nbytes


@pytest.mark.parametrize("nbytes", [2**45, 2**70])
def test_a_failed_allocation_leaves_the_device_usable(device, nbytes):
    with pytest.raises(ct.OutOfMemory, match=f"{nbytes:,} bytes"):
        ct.find_device(device).allocate(nbytes)
    assert np.asarray(ct.jit(lambda x: x + 1, device)(np.float32([1]))) == [2]


def test_a_slice_keeps_its_pinned_memory(device):
    gpu = ct.find_device(device)
    source, target, region = gpu.pinned(4096)[8:24], gpu.pinned(16), Region(gpu.allocate(19), 3, 16)
    gc.collect()
    source[:] = range(16)
    gpu.upload(source, region, blocking=False)
    gpu.download(region, target, blocking=False)
    gpu.record().synchronize()
    assert target.tolist() == [*range(16)]


@pytest.mark.parametrize("nbytes", [1, 257, 2048, 2049])
def test_a_download_writes_its_bytes_and_no_others_pinned_or_not(device, nbytes):
    gpu, data = ct.find_device(device), np.random.default_rng(0).integers(1, 256, nbytes, np.uint8)
    region = Region(gpu.allocate(nbytes + 3), 3, nbytes)
    gpu.upload(data, region)
    for memory in (gpu.pinned(nbytes + 2), np.empty(nbytes + 2, np.uint8)):
        memory[:] = 0
        gpu.download(region, memory[1:-1])
        assert memory.tolist() == [0, *data, 0]


def test_two_streams_are_peers(device, monkeypatch):
    from crosstie.backends.cuda.device import open_devices

    monkeypatch.setenv("CROSSTIE_CUDA_STREAMS", "2")
    first, *_, second = open_devices()
    assert first.stream != second.stream and first.is_peer(second)

    def step(x):
        with ct.on(first):
            y = ct.tanh(x) @ x
        with ct.on(second):
            return y * 2

    x = np.random.default_rng(0).normal(0, 1, (256, 256)).astype(np.float32)
    split = ct.jit(step, [first, second], certified=False)
    np.testing.assert_allclose(np.asarray(split(x)), np.tanh(x) @ x * 2, atol=1e-3)


@pytest.mark.parametrize("streams", ["0", "two", "-1", "17"])
def test_a_bad_number_of_streams_is_named(device, monkeypatch, streams):
    from crosstie.backends.cuda.device import open_devices

    monkeypatch.setenv("CROSSTIE_CUDA_STREAMS", streams)
    with pytest.raises(ct.DeviceUnavailable, match="CROSSTIE_CUDA_STREAMS"):
        open_devices()


def test_a_profile_runs_each_node_once(device):
    gpu = ct.find_device(device)
    views = [View(Storage(64), f32, (4, 2), (16, 4)) for _ in range(3)]
    regions = {view.storage: Region(gpu.allocate(64), 0, 64) for view in views}
    for value, region in enumerate(regions.values(), 1):
        gpu.upload(np.full(64, value, np.uint8), region)
    nodes = [Node(Copy(), (views[i],), (views[i + 1],), kernel=name) for i, name in ((1, "driver"), (0, "generic"))]
    seconds = gpu.compile(Partition(tuple(nodes), regions, frozenset(regions), frozenset(regions))).profile()
    last = np.empty(64, np.uint8)
    gpu.download(regions[views[2].storage], last)
    assert last.tolist() == ([2] * 8 + [3] * 8) * 4
    assert len(seconds) == 2 and min(seconds) > 0


def _script(text):
    """Run a program with the same driver as this process."""
    import pycuda

    emulated = "from tests.backends.cuda.emulator import Driver; emulated = Driver().install()"
    start = "emulated = None" if hasattr(pycuda, "VERSION") else emulated
    source = f"{start}\nimport threading, numpy as np, crosstie as ct\n{text}"
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)


def test_exit_with_live_objects_is_silent(device):
    done = _script("""
def work():
    global step, array, pending
    step, array = ct.jit(lambda a, x: a + x, "cuda"), ct.asarray(np.ones(8, "float32"), device="cuda")
    pending = step.submit(array, np.ones(8, "float32"))
thread = threading.Thread(target=work)
thread.start()
thread.join()
print(pending.result()[0])
""")
    assert (done.returncode, done.stdout, done.stderr) == (0, "2.0\n", "")


def test_exit_from_inside_the_context_is_silent(device):
    done = _script("""
ct.find_device("cuda").context.__enter__()
""")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_fault_loses_the_device_for_good(device):
    done = _script("""
gpu, step = ct.find_device("cuda"), ct.jit(lambda x: x + 1, "cuda")
array = ct.asarray(np.ones(8, "float32"), device=gpu)
if emulated:
    emulated.faulted = True
else:
    array.view.storage.region.buffer.address = 256
for call in (lambda: np.asarray(step(array)), gpu.synchronize, lambda: gpu.allocate(1)):
    try:
        call()
    except ct.DeviceLost as error:
        print("lost" if "start the program again" in str(error) else error)
del array
""")
    assert (done.returncode, done.stdout, done.stderr) == (0, "lost\n" * 3, "")


def test_torch_shares_memory_both_ways(device):
    torch = pytest.importorskip("torch")
    theirs = torch.arange(8.0, device="cuda")
    ours = ct.from_dlpack(theirs)
    ours[2:4] = -1.0
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    assert theirs.tolist() == [0, 1, -1, -1, 4, 5, 6, 7]

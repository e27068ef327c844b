import gc
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.contract.device import Partition, Region
from crosstie.core.graph import Node, Storage, View
from crosstie.core.ops import Copy
from tests.support.devices import require_device


def fresh():
    """A device of the test's own, with nothing compiled or allocated."""
    found = require_device("opencl")
    return type(found)(100, found.handle)


def without_a_compiler():
    device = fresh()
    device.generator.unit = lambda kernels: pytest.fail("a cached kernel was compiled again")
    return device


def doubled(device):
    return np.asarray(ct.jit(lambda x: x * 2, device, certified=False)(np.float32([1, 2]))).tolist()


def test_a_machine_without_a_driver_is_told_what_to_install(tmp_path):
    code = "import crosstie as ct; print([each.reason for each in ct.devices() if each.backend == 'opencl'])"
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stdout
    assert "pocl-opencl-icd" in printed or "pyopencl>=" in printed


@pytest.mark.parametrize("kernel", ["driver", "vector", "generic", "pitched"])
@pytest.mark.parametrize(("one_buffer", "source_pitch"), [(False, 512), (True, 512), (True, 768)])
def test_every_route_of_a_pitched_copy_spares_the_gaps(kernel, one_buffer, source_pitch):
    device, shape = require_device("opencl"), (1024, 64)
    # Each view ends on the last byte of its storage.
    views = [View(Storage(1023 * pitch + 272), ct.f32, shape, (pitch, 4), 16) for pitch in (source_pitch, 768)]
    sizes = [view.storage.nbytes for view in views]
    buffers = [device.allocate(sum(sizes))] * 2 if one_buffer else [device.allocate(size) for size in sizes]
    regions = [Region(buffers[0], 0, sizes[0]), Region(buffers[1], sizes[0] * one_buffer, sizes[1])]
    memory = [np.random.default_rng(size).integers(0, 100, size, np.uint8) + place for place, size in enumerate(sizes)]
    for data, region in zip(memory, regions, strict=True):
        device.upload(data, region)
    node = Node(Copy(), (views[0],), (views[1],))
    assert kernel in device.kernels(node)
    placed = {view.storage: region for view, region in zip(views, regions, strict=True)}
    device.compile(Partition((replace(node, kernel=kernel),), placed, frozenset(placed), frozenset(placed))).launch()
    found = np.empty_like(memory[1])
    device.download(regions[1], found)
    views[1].numpy(memory[1])[...] = views[0].numpy(memory[0])
    np.testing.assert_array_equal(found, memory[1])


def test_binaries_are_reused_and_damaged_ones_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    assert doubled(fresh()) == doubled(without_a_compiler()) == [2, 4]
    binary = max((tmp_path / "opencl").iterdir(), key=lambda path: path.stat().st_size)
    binary.write_bytes(binary.read_bytes()[:100])
    assert doubled(fresh()) == doubled(without_a_compiler()) == [2, 4]


def test_a_kernel_that_does_not_compile_reports_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    device = fresh()
    device.generator.unit = lambda kernels: "__kernel void broken() { no_such_name; }"
    with pytest.raises(ct.DeviceError, match="no_such_name"):
        doubled(device)


def test_too_large_an_allocation_leaves_the_device_usable():
    device = fresh()
    with pytest.raises(ct.OutOfMemory, match="cannot allocate"):
        device.allocate(device.info.memory_bytes + 1)
    buffer = device.allocate(1 << 20)
    assert device.free_memory() == device.info.memory_bytes - (1 << 20)
    del buffer
    gc.collect()
    assert device.free_memory() == device.info.memory_bytes
    assert doubled(device) == [2, 4]


def test_a_driver_on_the_processor_survives_a_refusal_by_the_system():
    if not require_device("opencl").info.software:
        pytest.skip("its buffers are not the process's memory")
    code = """if True:
        import resource, crosstie as ct
        device = ct.find_device("opencl")
        small = device.allocate(64)
        device.synchronize()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**27, resource.RLIM_INFINITY))
        try:
            device.allocate(2**29)
            device.synchronize()
        except ct.OutOfMemory:
            print("refused")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "refused\n"), done.stderr


@pytest.mark.parametrize("allocation", ["allocate", "pinned"])
def test_a_driver_out_of_resources_for_a_buffer_is_out_of_memory_and_not_lost(monkeypatch, allocation):
    device, cl = fresh(), pytest.importorskip("pyopencl")

    def refuse(*arguments):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=cl.status_code.OUT_OF_RESOURCES, routine="create"))

    with monkeypatch.context() as patch, pytest.raises(ct.OutOfMemory, match="OUT_OF_RESOURCES"):
        patch.setattr(cl, "Buffer", refuse)
        getattr(device, allocation)(64)
    assert doubled(device) == [2, 4]


@pytest.mark.parametrize(("version", "options"), [("1.2", []), ("2.2", ["-cl-std=CL2.0"]), ("3.0", ["-cl-std=CL3.0"])])
def test_subgroup_shuffles_are_compiled_as_a_language_that_exists(version, options):
    target = replace(require_device("opencl").generator.target, subgroup=1)
    from crosstie.backends.opencl.device import _options

    handle = SimpleNamespace(version=f"OpenCL {version} x", extensions="cl_khr_subgroup_shuffle", single_fp_config=0)
    assert _options(handle, target) == ["-w", *options]


def test_a_kernel_that_is_too_large_does_not_lose_the_device(monkeypatch):
    device = fresh()
    with monkeypatch.context() as patch:
        patch.setattr("crosstie.backends.opencl.kernel._enqueue", lambda *arguments: -5)
        with pytest.raises(ct.DeviceError, match="more registers"):
            doubled(device)
    assert np.asarray(ct.asarray(np.float32([1, 2]), device=device)).tolist() == [1, 2]


def test_a_lost_device_stays_lost(monkeypatch):
    device = fresh()
    array, event = ct.asarray(np.float32([1, 2]), device=device), device.record()
    with monkeypatch.context() as patch:
        patch.setattr("crosstie.backends.opencl.kernel._enqueue", lambda *arguments: -9999)
        with pytest.raises(ct.DeviceLost):
            doubled(device)
    others = (lambda: device.allocate(4), lambda: np.asarray(array), lambda: device.wait(event))
    for call in (device.synchronize, device.record, device.free_memory, *others):
        with pytest.raises(ct.DeviceLost):
            call()

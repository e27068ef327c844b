import gc
import weakref

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.simulated import SimulatedDevice, Simulation
from tests.support.devices import on_devices


def add_one(array):
    ct.jit(lambda x: x.__setitem__(..., x + 1), array.device)(array)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "int8", "uint8"])
@pytest.mark.parametrize("key", [..., np.s_[1:, ::2], np.s_[::-1, 1], np.s_[2:2]])
def test_numpy_memory_is_shared_in_both_directions(dtype, key):
    memory = np.arange(24).reshape(4, 6).astype(dtype)
    expected = memory.copy()
    expected[key] += 1
    array = ct.from_dlpack(memory[key])
    add_one(array)
    np.testing.assert_array_equal(memory, expected)
    back = np.from_dlpack(array)
    np.testing.assert_array_equal(back, expected[key])
    assert np.shares_memory(back, memory) == (back.size > 0 and memory[key].strides[0] > 0)


def test_shared_memory_lives_as_long_as_either_side_and_no_longer():
    memory = np.arange(4, dtype=np.float32)
    alive, back = weakref.ref(memory), np.from_dlpack(ct.from_dlpack(memory))
    del memory
    gc.collect()
    assert alive() is not None and back.tolist() == [0, 1, 2, 3]
    del back
    gc.collect()
    assert alive() is None


def test_memory_without_an_address_goes_as_a_copy():
    array = ct.ones(3, device=SimulatedDevice(Simulation()))
    assert np.from_dlpack(array).tolist() == [1, 1, 1]
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(array, copy=False)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.ones(2, np.complex64), "complex64"), ([1.0], "does not speak DLPack"), (np.ones(2, ">f4"), "ct.asarray")],
)
def test_what_cannot_be_shared_is_refused(array, message):
    with pytest.raises(ct.TraceError, match=message):
        ct.from_dlpack(array)


def test_what_must_be_copied_is_unless_that_is_forbidden():
    fixed, memory, elsewhere = np.broadcast_to(np.float32(1), 3), np.ones(3, np.float32), SimulatedDevice(Simulation())
    for array in ct.from_dlpack(fixed), ct.from_dlpack(memory, copy=True), ct.from_dlpack(memory, device=elsewhere):
        add_one(array)
        assert (array.tolist(), fixed.tolist(), memory.tolist()) == ([2] * 3, [1] * 3, [1] * 3)
    with pytest.raises(BufferError, match="read-only"):
        ct.from_dlpack(fixed, copy=False)
    with pytest.raises(BufferError, match="cannot use"):
        ct.from_dlpack(memory, device=elsewhere, copy=False)
    with pytest.raises(BufferError, match="reversed"):
        np.from_dlpack(ct.from_dlpack(memory)[::-1], copy=False)


def test_pinned_host_memory_is_shared():
    class Pinned(np.ndarray):
        def __dlpack_device__(self):
            return 3, 0

    memory = np.zeros(2, np.float32)
    add_one(ct.from_dlpack(memory.view(Pinned)))
    assert memory.tolist() == [1, 1]


@on_devices("cpu", "cuda", slow=["vulkan"])
def test_torch_takes_a_reversed_view_and_a_copy_of_bf16(device):
    torch = pytest.importorskip("torch")
    array = ct.arange(3, dtype=ct.bf16, device=device)
    assert torch.from_dlpack(array[::-1]).tolist() == [2, 1, 0]
    copy = torch.from_dlpack(array, copy=True)
    add_one(array)
    assert (copy.dtype, copy.tolist()) == (torch.bfloat16, [0, 1, 2])


@on_devices("cpu", "cuda")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_memory_is_shared_in_both_directions(device, dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(24, device=device).reshape(4, 6).to(getattr(torch, dtype))
    expected = tensor.clone()
    expected[1:, 1::2] += 1
    array = ct.from_dlpack(tensor[1:, 1::2])
    add_one(array)
    back = torch.from_dlpack(array)
    assert back.data_ptr() == tensor[1:, 1::2].data_ptr() and back.dtype == tensor.dtype
    assert torch.equal(tensor, expected)


@pytest.mark.needs_device("cuda")
def test_work_on_torchs_stream_and_on_ours_stays_in_order():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(2**24, device="cuda")
    increment = ct.jit(lambda x: x.__setitem__(..., x + 1), "cuda")
    increment(array := ct.from_dlpack(tensor))
    torch.from_dlpack(array)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        tensor.mul_(10)
        ct.from_dlpack(tensor)
        for _ in range(200):
            increment(array)
        assert torch.from_dlpack(array).unique().tolist() == [210]

"""One program serves new arrays, and what programs keep has a bound."""

import gc
import os
import random
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends import Buffer, Node, Storage
from crosstie.backends.cpu import compiler
from crosstie.backends.cpu.processor import INSTRUCTIONS
from crosstie.core import cache
from crosstie.core.jit import jitted
from crosstie.core.runtime import bindings, pools
from crosstie.core.tracing.eager import eager
from tests.support.counting import CountingCpu, CountingQueue


@pytest.fixture(params=[CountingCpu, CountingQueue])
def device(request):
    return request.param()


def increment(x):
    x += 1


def test_a_result_fed_back_compiles_once_and_soon_allocates_nothing(device):
    run, y = ct.jit(lambda x: x + 1, device), ct.zeros(8, device=device)
    for _ in range(3):
        y = run(y)
    allocated = device.counts["allocate"]
    for _ in range(50):
        y = run(y)
    assert (y.tolist(), device.counts["compile"], device.counts["allocate"]) == ([53] * 8, 1, allocated)


def test_a_written_argument_may_be_a_new_array_each_time(device):
    run, arrays = ct.jit(increment, device), [ct.full(4, float(n), device=device) for n in range(20)]
    for array in arrays:
        run(array[:2])
        run.submit(array[:2])
    assert [array.tolist() for array in arrays] == [[n + 2, n + 2, n, n] for n in range(20)]
    assert device.counts["compile"] == 1


def test_large_arguments_get_a_slot_only_if_they_pass(monkeypatch):
    monkeypatch.setattr(bindings, "SMALL_BYTES", 0)
    device = CountingQueue()
    run, y = ct.jit(ct.add, device), ct.zeros(8, device=device)
    weights = [ct.full(8, float(n), device=device) for n in range(3)]
    for weight in weights * 10:
        y = run(y, weight)
    compiled, device.calls = device.counts["compile"], []
    y = run(y, weights[1])
    assert device.calls == ["copy", "launch", "copy"] and compiled == device.counts["compile"] <= 5
    assert y.tolist() == [31] * 8


def test_many_small_arguments_are_not_copied_while_they_stay():
    device = CountingQueue()
    run, weights = ct.jit(lambda x, ws: x + sum(ws), device), [ct.ones(2, device=device) for _ in range(20)]
    y = run(run(ct.zeros(2, device=device), weights), weights)
    device.calls = []
    y = run(y, weights)
    assert (device.calls.count("copy"), device.counts["compile"], y.tolist()) == (2, 2, [60, 60])


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_interleaved_arrays_of_another_library_are_both_written(name):
    def both(a, b):
        a += 1
        b += 2

    memory = np.zeros(6, np.float32)
    ct.jit(both, name)(ct.from_dlpack(memory[::2], device=name), ct.from_dlpack(memory[1::2], device=name))
    assert memory.tolist() == [1, 2] * 3


def test_a_program_keeps_no_argument_alive(device):
    run, x = ct.jit(increment, device), ct.zeros(2**19, device=device)
    buffer = weakref.ref(x.view.storage.region.buffer)
    run(x)
    del x
    assert buffer() is None


def test_rows_of_an_array_share_a_program(device):
    x = ct.asarray(np.arange(50 * 64.0).reshape(50, 64), device=device)
    run = ct.jit(lambda row: row[3] + 1, device)
    assert [float(run(row)) for row in x] == [64 * n + 4 for n in range(50)]
    assert device.counts["compile"] == 2


@pytest.mark.parametrize("seed", range(20))
def test_programs_that_share_memory_keep_out_of_each_others_way(seed):
    """Results are dropped, and their buffers used again, while earlier steps are still queued."""
    rng, device = random.Random(seed), CountingQueue(seed)
    functions = [lambda a, b: a[::-1] - b, lambda a, b: (a + b)[::-1] % 7, lambda a, b: a.__iadd__(b[::-1] + 0) * 1]
    compiled = [ct.jit(function, device) for function in functions]
    wanted = [np.arange(4, dtype=np.int32) * n for n in range(4)]
    arrays, pending = [ct.asarray(each, device=device) for each in wanted], []
    for _ in range(40):
        which, a, b, target = rng.randrange(3), *rng.choices(range(4), k=3)
        result = functions[which](wanted[a], wanted[b])
        if rng.random() < 0.3:
            pending.append((compiled[which].submit(arrays[a], arrays[b]), result.tolist()))
        else:
            arrays[target], wanted[target] = compiled[which](arrays[a], arrays[b]), result
    assert [each.tolist() for each in arrays] == [each.tolist() for each in wanted]
    assert all(each.result().tolist() == values for each, values in pending)


def test_zeros_and_shared_results_never_get_a_used_buffer():
    run, x = ct.jit(lambda x: x + 1, "cpu"), ct.ones(8, device="cpu")
    shared = np.from_dlpack(run(x))
    assert not run(run(run(x))).view.storage.region.buffer.zeroed
    assert ct.zeros(8, device="cpu").tolist() == [0] * 8 and shared.tolist() == [2] * 8


def test_programs_share_an_arena_and_free_it():
    device, x = CountingQueue(), np.ones(1024, np.float32)
    programs = [ct.jit(lambda x, n=n: x + n, device) for n in range(10)]
    assert [program.submit(x).result()[0] for program in programs] == list(range(1, 11))
    assert device.used() == 2 * x.nbytes
    del programs
    assert device.used() == 0


def test_pooled_results_make_way_when_memory_runs_out():
    device = CountingQueue(memory_bytes=4 * 4096)
    run = ct.jit(lambda x: x + 1, device)
    run(np.ones(1024, np.float32))
    assert device.used() == 3 * 4096
    assert ct.ones(2048, device=device).shape == (2048,)


def test_eager_programs_make_way_when_memory_runs_out():
    device = CountingQueue(memory_bytes=4 * 4096)
    assert (ct.ones(1024, device=device) + 1).tolist() == [2] * 1024 and device.used() >= 2 * 4096
    assert ct.ones(4096, device=device).shape == (4096,)


def test_many_shapes_leave_the_memory_of_host_and_device_flat(monkeypatch):
    monkeypatch.setattr(jitted, "MAX_VARIANTS", 8)
    device, held = CountingQueue(), []
    run = ct.jit(lambda x: x * 2, device)
    for lengths in (range(1000, 1100), range(1100, 1400)):
        for length in lengths:
            run(np.ones(length, np.float32))
        gc.collect()
        held.append(sum(type(each) in (Node, Storage, Buffer) for each in gc.get_objects()))
        assert device.used() <= (pools.MAX_SHELVES + 8) * 4 * length
    assert held[1] - held[0] < 10


def test_the_variant_that_is_dropped_is_the_one_used_longest_ago(monkeypatch):
    monkeypatch.setattr(jitted, "MAX_VARIANTS", 3)
    traced = []
    run = ct.jit(lambda n: traced.append(n), "reference")
    for n in (0, 1, 2, 0, 3, 0, 1):
        run(n)
    assert traced == [0, 1, 2, 3, 1]


def test_cpu_unloads_the_libraries_that_nothing_uses(monkeypatch):
    def loaded():
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/crosstie-" in line}

    monkeypatch.setattr(compiler, "MAX_LOADED", 1)
    building, before = compiler.Compiler(INSTRUCTIONS[-1], 1), loaded()
    symbols = [compiler.Symbol(name, "", f"int {name};") for name in ("kept", "dropped", "latest")]
    kept = building.addresses(symbols[:1])
    for symbol in symbols[1:]:
        building.addresses([symbol])
    assert len(loaded() - before) == 2
    del kept
    assert len(loaded() - before) == 1


def test_the_cache_folder_evicts_old_entries_and_nothing_else(monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    monkeypatch.setenv("CROSSTIE_CACHE_MB", "1")
    others = [tmp_path / "certificates" / "cpu" / "a.json", tmp_path / "kind" / ("a" * 40)]
    for path in others:
        cache.write_atomically(path, b"precious")
        os.utime(path, (0, 0))
    for number in range(30):
        cache.store("kind", str(number), bytes(100_000))
        os.utime(cache._entry("kind", str(number)), (number + 1, number + 1))
        assert cache.lookup("kind", "0")
    assert [n for n in range(30) if cache.lookup("kind", str(n))] == [0, *range(22, 30)]
    assert all(path.exists() for path in others)
    monkeypatch.setenv("CROSSTIE_CACHE_MB", "2GB")
    with pytest.raises(ct.Error, match="CROSSTIE_CACHE_MB is a whole number"):
        cache.store("kind", "key", b"")


@dataclass
class Layer:
    weight: ct.Tensor
    scale: float
    name: str = "layer"

    def __post_init__(self):
        self.scale *= 2


def test_dataclasses_and_subclasses_pass_through(device):
    class Array(ct.Tensor):
        pass

    @dataclass(frozen=True)
    class Result:
        value: ct.Tensor

    def apply(layer):
        assert type(layer.weight) is Array and layer.name == "layer"
        return Result(Array((layer.weight * layer.scale).view))

    run = ct.jit(apply, device)
    results = [run(Layer(Array(ct.full(2, float(n), device=device).view), n / 2)) for n in range(4)]
    assert [(type(each.value), each.value.tolist()) for each in results] == [(Array, [n * n] * 2) for n in range(4)]
    assert device.counts["compile"] == 1


def test_an_eager_function_keeps_views_and_writes_in_place(device):
    @eager
    def doubled_tail(x, key):
        x[key] *= 2
        return x, x[key]

    x = ct.asarray([[1.0, 2, 3]] * 40, device=device)
    row = x[30]
    same, tail = doubled_tail(row, np.s_[None, ..., 1:])
    tail[0, 0] = 9.0
    assert same is row and x[29:32].tolist() == [[1, 2, 3], [1, 9, 6], [1, 2, 3]]


def test_integers_and_lengths_that_vary_compile_no_further_kernel(monkeypatch):
    x, add = ct.zeros(3, ct.i32, "cpu"), eager(lambda a, b: a + b)
    centred = ct.jit(lambda x: x - ct.mean(x, axis=0), "cpu")

    def check(n):
        values = np.arange(n * 3.0).reshape(n, 3)
        assert add(x, n).tolist() == [n] * 3
        np.testing.assert_allclose(centred(values), values - values.mean(0), atol=1e-5)

    check(10), check(11)
    monkeypatch.setattr(compiler.Compiler, "_load", None)
    for n in range(12, 20):
        check(n)


def test_eager_arrays_on_two_devices_are_refused():
    with pytest.raises(ct.TraceError, match="on cpu:0 and reference:0; move one"):
        eager(lambda a, b: a + b)(ct.ones(2, device="cpu"), ct.ones(2, device="reference"))

"""What the generator offers a device, what it then runs, and the scratch memory that this takes."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.generator import copies
from tests.backends.generator.hosted import HostedC


def copy_kernels(device, x, key, *disabled):
    disable = [ct.Disabled(frozenset({"op:copy", f"kernel:{name}"}), "a test says so") for name in disabled]
    step = ct.jit(lambda x: x[key], device, strict=True, certified=False, disable=disable)
    held = ct.asarray(x, device=device)
    np.testing.assert_array_equal(np.asarray(step(held)), x[key])
    return [node.kernel for node in step.plan(held).graph.nodes]


@pytest.mark.parametrize(
    ("disabled", "expected"),
    [((), "pitched"), (("driver",), "vector"), (("vector",), "generic"), (("vector", "generic"), "driver")],
)
def test_no_race_of_copy_kernels_includes_a_disabled_one(grouped_device, disabled, expected):
    x = np.arange(2**18, dtype=np.float32).reshape(256, 1024)
    assert copy_kernels(grouped_device, x, np.s_[:, :512], *disabled) == [expected]


@pytest.mark.parametrize(("rows", "tried"), [(copies.MOST_DRIVER_ROWS, True), (copies.MOST_DRIVER_ROWS + 1, False)])
def test_the_driver_is_not_even_tried_on_very_many_rows(grouped_device, monkeypatch, tmp_path, rows, tried):
    timed = set()
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    monkeypatch.setattr(copies, "_seconds", lambda device, node, *rest: timed.add(node.kernel) or 1.0)
    copy_kernels(grouped_device, np.ones((rows, 32), np.float32), np.s_[:, :16])
    assert timed == {"vector", "generic", *["driver"] * tried}


def test_work_whose_scratch_passes_the_devices_limit_goes_elsewhere():
    device, x = HostedC(), np.random.default_rng(0).normal(size=(4, 4096)).astype(np.float32)
    device.generator.target = replace(device.generator.target, max_span=x.nbytes)
    with pytest.raises(ct.PlanError, match="bytes of scratch memory, and can have 65,536"):
        ct.jit(lambda x: ct.top_k(x, 300), device, strict=True, certified=False).plan(x)
    fitting = ct.jit(lambda x: ct.top_k(x, 300), device, strict=True, certified=False)(x[:1])
    np.testing.assert_array_equal(np.asarray(fitting[0]), np.sort(x[:1])[:, :-301:-1])


def test_scratch_memory_goes_with_the_last_step_that_uses_it():
    device = HostedC()
    step = ct.jit(ct.sum, device, certified=False)
    assert np.asarray(step(np.ones(20_000, np.float32))) == 20_000
    assert device.generator._scratch() is not None
    del step
    gc.collect()
    assert device.generator._scratch() is None

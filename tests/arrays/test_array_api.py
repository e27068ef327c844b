"""`crosstie.array_api` is the standard, as array-api-strict has it, and libraries written for that run on it."""

import inspect
import itertools
import operator
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
import crosstie.array_api as xp
from tests.support.arrays import TYPES
from tests.support.devices import on_devices

strict = pytest.importorskip("array_api_strict")
STANDARD_TYPES = [name for name in TYPES if name != "float16"]


@pytest.mark.parametrize(("ours", "theirs"), [(xp, strict), (xp.linalg, strict.linalg)])
def test_every_function_is_there_and_takes_the_standards_keywords(ours, theirs):
    functions = [name for name in theirs.__all__ if inspect.isfunction(getattr(theirs, name)) and "strict" not in name]
    for name in set(functions) - {"eig", "eigvals"}:
        parameters = inspect.signature(getattr(theirs, name)).parameters.values()
        unnamed = [None for each in parameters if each.kind is each.POSITIONAL_ONLY]
        named = {each.name: None for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        inspect.signature(getattr(ours, name)).bind(*unnamed, **named)


def test_an_array_has_the_standards_attributes():
    x, wanted = xp.ones(1, device="reference"), set(dir(strict.ones(1))) - set(dir(object))
    wanted = {name for name in wanted if name.endswith("__") or not name.startswith("_")}
    assert wanted - set(dir(x)) <= {"__dict__", "__weakref__", "__buffer__", "__release_buffer__", "__array_priority__"}
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xp
    with pytest.raises(ValueError, match="2099.12"):
        x.__array_namespace__(api_version="2099.12")


@pytest.mark.parametrize("function", [operator.add, operator.truediv, operator.and_, operator.lt, operator.matmul])
def test_operators_promote_as_the_standard_says(function):
    def operands(m, **options):
        return [m.ones(1, dtype=getattr(m, name), **options) for name in STANDARD_TYPES] + [True, 1, 1.0]

    pairs = zip(
        *(itertools.product(each, repeat=2) for each in (operands(xp, device="reference"), operands(strict))),
        strict=True,
    )
    for ours, theirs in pairs:
        try:
            expected = np.from_dlpack(function(*theirs))
        except (TypeError, ValueError, AttributeError):
            continue
        found = function(*ours)
        assert (type(found), found.dtype.stored_as) == (xp.Array, expected.dtype), ours
        if function is operator.add:
            assert xp.result_type(*ours) is found.dtype


def test_types_are_described_as_the_standard_says():
    for a, b in itertools.product(STANDARD_TYPES, repeat=2):
        assert xp.can_cast(getattr(xp, a), getattr(xp, b)) == strict.can_cast(getattr(strict, a), getattr(strict, b))
    for name, kind in itertools.product(
        STANDARD_TYPES, ["bool", "signed integer", "integral", "real floating", "numeric"]
    ):
        assert xp.isdtype(getattr(xp, name), kind) == strict.isdtype(getattr(strict, name), kind)
    assert (
        xp.finfo(xp.bfloat16).max == xp.nextafter(xp.asarray(xp.inf, dtype=xp.bfloat16, device="reference"), 0).item()
    )


def test_nothing_narrows():
    n = xp.asarray([2**53 + 1, 3], device="reference")
    assert (n.dtype, n.sum().item(), (n[1:] / 10).item(), (n[1:] * 0.1).item()) == (ct.i64, 2**53 + 4, 0.3, 3 * 0.1)
    small = xp.astype(n[1:], xp.int32)
    assert ((small / 10).item(), (small + np.array([2**40])).item(), small.sum().dtype) == (0.3, 2**40 + 3, ct.i64)
    assert ct.jit(lambda x: x / 10, "reference")(small).item() == 0.3
    assert xp.where(n > 3, 0.1, 0.2).tolist() == [0.1, 0.2]


def test_released_arrays_keep_their_types():
    half, whole = ct.ones((2, 2), ct.f16, "reference"), ct.asarray(np.arange(3), device="reference")
    results = (
        half @ half,
        half.sum(),
        whole,
        whole / 2,
        whole.sum(),
        whole.argmax(),
        ct.asarray(np.ones(1), device="cpu"),
    )
    assert [each.dtype for each in results] == [ct.f32, ct.f32, ct.i32, ct.f32, ct.i32, ct.i32, ct.f32]


@on_devices("reference", "cpu", slow=["cuda", "opencl", "vulkan", "openvino"])
def test_a_device_lists_exactly_the_types_that_it_computes_in(device):
    info = xp.__array_namespace_info__()
    listed = info.dtypes(device=device)
    assert ct.find_device(device) in info.devices()
    assert set(info.default_dtypes(device=device).values()) <= set(listed.values())
    for name in STANDARD_TYPES:
        x = xp.ones(2, dtype=getattr(xp, name), device=device)
        plan = ct.jit(lambda x: x * x, device).plan(x)
        assert (name in listed) == (not any(each.left_device for each in plan.fallbacks)), name
        assert (x * x).device is x.device


@pytest.mark.parametrize("make", [xp.asarray, ct.asarray, lambda data, dtype, device: ct.constant(data, dtype)])
def test_an_array_pickles(make):
    x = make([[1.5, 2], [3, 4]], dtype=ct.bf16, device="reference").T
    twin = pickle.loads(pickle.dumps(x))
    assert (type(twin), twin.dtype, twin.device, twin.tolist()) == (type(x), ct.bf16, x.device, [[1.5, 3], [2, 4]])


@on_devices("cpu", "vulkan")
@pytest.mark.slow
def test_scikit_learn_and_scipy_run_on_our_arrays(device):
    pytest.importorskip("sklearn")
    example = Path(__file__).parents[2] / "examples" / "other_libraries" / "scikit_learn.py"
    subprocess.run(
        [sys.executable, example, device], check=True, env=os.environ | {"PYTHONWARNINGS": "error::UserWarning"}
    )

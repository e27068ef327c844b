"""Seeded random programs of views, broadcasts, indexing and writes leave what they leave in numpy."""

import operator

import numpy as np
import pytest

import crosstie as ct
import crosstie.array_api as xp
from tests.support.arrays import TYPES, WHOLE, ordinary
from tests.support.devices import on_devices


def random_key(rng, shape, arrays):
    """An index for this shape. With `arrays` it may hold integer arrays and masks."""
    key, axis, count = [], 0, int(rng.integers(1, 4))
    while axis < len(shape):
        length, kind = (
            shape[axis],
            rng.choice(["slice", "slice", "integer", "new", "ids", "mask"][: 6 if arrays else 4]),
        )
        if kind == "mask" and not any(isinstance(part, np.ndarray) for part in key):
            key.append(rng.random(shape[axis : axis + rng.integers(0, 3)]) < np.array(0.6))
            key[-1] = np.asarray(key[-1])
            axis, arrays = axis + key[-1].ndim, False
        elif kind == "new":
            key.append(None)
        else:
            if kind in ("integer", "ids") and length:
                key.append(
                    rng.integers(-length, length, count) if kind == "ids" else int(rng.integers(-length, length))
                )
            else:
                ends = [None if rng.random() < 0.6 else int(rng.integers(-length - 1, length + 2)) for _ in range(2)]
                key.append(slice(*ends, int(rng.choice([1, 1, 2, -1, -2]))))
            axis += 1
    # Ending in an ellipsis keeps numpy from giving a scalar, which is no view.
    return (*key[: rng.integers(len(key) + 1)], ...)


def random_step(rng, values):
    """A function of the library and the arrays so far, which may write one of them and gives a new one."""
    at = int(rng.integers(len(values)))
    x, kind = values[at], rng.choice(["view", "turn", "gather", "write", "write", "update", "broadcast"])
    key = random_key(rng, x.shape, arrays=kind in ("gather", "write"))
    if kind in ("view", "gather"):
        return lambda m, values: values[at][key]
    if kind == "turn":
        order = tuple(map(int, rng.permutation(x.ndim)))
        return lambda m, values: m.permute_dims(values[at], order)
    if kind == "broadcast":
        return lambda m, values: m.asarray(m.broadcast_to(values[at], (2, *x.shape))[:, None], copy=True)
    shape = x[key].shape
    sources = [place for place, each in enumerate(values) if each.shape == shape[max(len(shape) - each.ndim, 0) :]]
    source = int(rng.choice(sources)) if sources and rng.random() < 0.8 else None
    fresh = ordinary(rng, shape[rng.integers(len(shape) + 1) :], x.dtype.name)
    update = rng.choice([operator.iadd, operator.imul])

    def step(m, values):
        value = fresh if source is None else m.flip(values[source])
        if kind == "write":
            # numpy copies an overlapping source for some kinds of index only.
            values[at][key] = value.copy() if m is np else value
        else:
            values[at][key] = update(values[at][key], value)
        return values[at]

    return step


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@on_devices("reference", slow=["cpu", "cuda", "opencl", "vulkan", "openvino"])
def test_random_programs(device, traced):
    for seed in range(150 if device == "reference" else 66 if WHOLE else 6):
        rng = np.random.default_rng([seed, traced])
        first = ordinary(rng, rng.integers(1, 5, rng.integers(1, 4)), TYPES[(seed + 6 * traced) % len(TYPES)])
        state, expected, steps = xp.asarray(first, device=device), [first], []
        for _ in range(8):
            steps.append(random_step(rng, expected))
            expected.append(np.asarray(steps[-1](np, expected)))

        def program(x, steps=steps):
            values = [x]
            for step in steps:
                values.append(step(xp, values))
            return values

        found = (ct.jit(program, device) if traced else program)(state)
        for place, (ours, theirs) in enumerate(zip([state, *found], [first, *expected], strict=True)):
            np.testing.assert_array_equal(np.asarray(ours), theirs, f"seed {seed}, value {place}", strict=True)


@pytest.mark.parametrize("traced", [False, True])
def test_a_product_in_place_and_a_mask_among_slices_write_through_a_view(traced):
    def program(x):
        y = x[1:]
        y @= x[:2, :].T @ x[:2]
        x[::-1, x[0] > 1] = -x[:, :1].sum()

    expected = np.arange(9, dtype=np.float32).reshape(3, 3)
    ours = ct.asarray(expected, device="reference")
    program(expected)
    (ct.jit(program, "reference") if traced else program)(ours)
    np.testing.assert_array_equal(ours, expected)

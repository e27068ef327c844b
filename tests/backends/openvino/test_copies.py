import numpy as np
import pytest

import crosstie as ct

NO_STRIDED_COPY = ct.Disabled(frozenset({"device:strided_copy"}), "switched off by this test")
SHAPE = (4, 6, 5)


def random_view(rng, shape):
    """A function that cuts a view of this shape from an array of SHAPE, by steps, reversals and a transposition."""
    order = rng.permutation(3)
    order = order if all(n <= SHAPE[axis] for n, axis in zip(shape, order, strict=True)) else np.arange(3)
    key = []
    for length, axis in zip(shape, order, strict=True):
        step = int(rng.integers(1, (SHAPE[axis] - 1) // max(length - 1, 1) + 1))
        start = int(rng.integers(SHAPE[axis] - (length - 1) * step))
        key.append(slice(start, start + (length - 1) * step + 1, step))
    flip = tuple(slice(None, None, int(rng.choice([1, 1, -1]))) for _ in shape)
    return lambda x, library: library.permute_dims(x, tuple(map(int, order)))[tuple(key)][flip]


def random_program(rng):
    """Copies between views of two arrays and of a temporary, each of which may read what the earlier ones wrote."""
    shapes = [tuple(int(rng.integers(1, n + 1)) for n in SHAPE) for _ in range(4)]
    steps = [(*rng.integers(3, size=2), random_view(rng, shape), random_view(rng, shape)) for shape in shapes]

    def program(a, b, library=ct):
        arrays = [a, b, a.copy()]
        for source, target, read, write in steps:
            write(arrays[target], library)[...] = read(arrays[source], library)
        return arrays[2]

    return program


@pytest.mark.parametrize("seed", range(24))
def test_strided_copies_agree_with_the_route_round_them_and_with_numpy(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(["float32", "float16", "int32", "uint8"][seed % 4])
    program, start = (
        random_program(rng),
        [rng.integers(0, 256, (*SHAPE[:2], 5 * dtype.itemsize), "u1").view(dtype) for _ in "ab"],
    )
    expected = [each.copy() for each in start]
    expected.append(program(*expected, library=np))
    for disable in ([], [NO_STRIDED_COPY]):
        arrays = [ct.asarray(each, device="openvino") for each in start]
        run = ct.jit(program, "openvino", strict=True, disable=disable)
        assert {each.route for each in run.plan(*arrays).fallbacks} == (
            {"as a gather and an indexed write"} if disable else set()
        )
        for found, wanted in zip([*arrays, run(*arrays)], expected, strict=True):
            assert np.asarray(found).tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", [ct.f32, ct.f16, ct.bf16])
def test_a_read_sees_the_rows_scattered_before_it(on_both, dtype):
    def step(cache, ids, rows):
        before = ct.sum(cache, axis=0)
        ct.scatter(cache[:, 1:], ids, rows)
        cache[0] = 5
        return before, cache[::-1] * 2, ct.gather(cache, ids)

    rows = np.linspace(0, 1, 8, dtype="f4").reshape(4, 2)
    for found, expected in on_both(step, np.int32([3, -1, 6, 0]), rows, state=[(np.arange(18).reshape(6, 3), dtype)]):
        np.testing.assert_array_equal(found, expected)

"""What the shared rules make of ordinary programs, on each dialect of the generator, and that the results hold."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.cpu.compiler import Compiler
from tests.support.devices import on_devices, require_device

everywhere = on_devices("cpu", slow=("opencl", "vulkan", "cuda"))


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def planned(device, function, *arrays, tolerance=2e-5, **options):
    """The plan, once its results are seen to be the reference's."""
    step = ct.jit(function, device, strict=True, certified=False, **options)
    found, wanted = (each(*arrays) for each in (step, ct.jit(function, "reference")))
    for ours, theirs in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, wanted)), strict=True):
        scale = np.abs(np.asarray(theirs)).max(initial=0) if theirs.dtype.floating else 0
        assert ours.dtype is theirs.dtype
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), 0, tolerance * float(scale))
    return step.plan(*arrays)


def ops(plan):
    return [node.op.name for node in plan.graph.nodes]


def arena_bytes(plan):
    results = {view.storage for view in plan.graph.outputs}
    return sum(
        {
            view.storage: view.storage.nbytes
            for node in plan.graph.nodes
            for view in node.outputs
            if view.storage not in results
        }.values()
    )


def layer_norm(x, axis=-1):
    centred = x - ct.mean(x, axis, keepdims=True)
    return centred / ct.sqrt(ct.mean(centred * centred, axis, keepdims=True) + 1e-5)


def softmax(x, axis=-1):
    weights = ct.exp(x - ct.max(x, axis, keepdims=True))
    return weights / ct.sum(weights, axis, keepdims=True)


ONE_REDUCTION = {
    "layer norm": (layer_norm, (5, 100)),
    "layer norm of a sum": (lambda x: layer_norm(x + x[0]) * x[1], (5, 100)),
    "layer norm of columns": (lambda x: layer_norm(x, 1), (2, 24, 70)),
    "layer norm over two axes": (lambda x: layer_norm(x, (0, 2)), (3, 4, 50)),
    "softmax": (softmax, (5, 100)),
    "softmax of long rows": (softmax, (2, 9000)),
    "softmax of long columns": (lambda x: softmax(x, 0), (9000, 20)),
    "sum of squares": (lambda x: ct.sum(x * x), (300, 100)),
    "mean of halves": (lambda x: ct.mean(x.astype(ct.f16), 0), (1500, 40)),
    "sum of a slice": (lambda x: ct.sum(x[1:, 2:]), (200, 50)),
    "distances": (lambda x: ct.sum((x[:, None] - x[None]) ** 2, -1), (20, 32)),
    "max pool": (lambda x: ct.max_pool(x, 3, stride=2), (2, 3, 15, 41)),
    "mean and deviation": (lambda x: (ct.mean(x, 1), ct.std(x, 1)), (5, 100)),
}


@everywhere
@pytest.mark.parametrize("program", ONE_REDUCTION)
def test_maps_and_copies_join_their_reduction(device, program):
    function, shape = ONE_REDUCTION[program]
    assert ops(planned(device, function, normal(*shape))) == ["map_reduce"]


@everywhere
def test_a_sum_over_columns_copies_nothing(device):
    assert ops(planned(device, lambda x: ct.sum(x, axis=0), normal(3000, 70))) == ["reduce"]


@everywhere
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ct.exp(x).T + 1,
        lambda x: ct.exp(x)[::-2, 3:9] + 1,
        lambda x: x.T.copy() * 2,
        lambda x: (x + x[0]).reshape(4, 3, 10).mT.astype(ct.f16) - 1,
        lambda x: x.T.reshape(-1) + 1,
        lambda x: ct.exp(x).T,
    ],
)
def test_maps_fuse_through_views(device, function):
    assert ops(planned(device, function, normal(12, 10), tolerance=1e-3)) == ["map"]


def test_work_is_not_repeated_for_each_reader_of_a_broadcast():
    assert ops(planned("cpu", lambda x: ct.exp(x[0]) + x, normal(12, 10))) == ["map", "map"]


def test_a_value_that_is_read_between_the_parts_is_still_written():
    def function(x):
        centred = x - ct.mean(x, -1, keepdims=True)
        return centred * ct.cumulative_sum(centred, -1), ct.sum(centred * centred, -1)

    assert ops(planned("cpu", function, normal(5, 100))) == ["map_reduce", "cumsum", "map"]


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_product_takes_its_epilogue(device, dtype):
    arrays = normal(70, 50, dtype=dtype), normal(33, 50, dtype=dtype), normal(33)
    assert ops(planned(device, lambda x, w, b: ct.relu(x @ w.T + b), *arrays)) == ["contract"]


@everywhere
@pytest.mark.parametrize(("groups", "outputs"), [(1, 70), (2, 6), (4, 4)])
def test_a_convolution_reads_its_windows_where_they_lie(device, groups, outputs):
    arrays = normal(2, 4, 9, 20), normal(outputs, 4 // groups, 3, 3), normal(outputs)
    plan = planned(device, lambda x, w, b: ct.relu(ct.conv(x, w, b, groups=groups)), *arrays)
    assert ops(plan) == ["contract"]


@everywhere
def test_einsum_copies_neither_its_operands_nor_its_result(device):
    plan = planned(device, lambda a, b: ct.einsum("biks,sbjk->jbi", a, b), normal(2, 70, 5, 3), normal(3, 2, 20, 5))
    assert ops(plan) == ["contract"]


@everywhere
def test_an_integer_product_needs_no_memory_of_its_own(device):
    a = np.random.default_rng(0).integers(-(2**31), 2**31, (512, 512), np.int32)
    plan = ct.jit(lambda a: a @ a, device, strict=True, certified=False).plan(a)
    assert (ops(plan), arena_bytes(plan)) == (["matmul"], 0)


@everywhere
@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8")])
def test_products_of_bytes_that_share_a_factor_read_the_bytes(device, types):
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(0, 256, s).astype(t)
        for s, t in zip([(9, 131), (131, 64), (131, 5)], types + types[1:], strict=True)
    )
    weights = ct.constant(b, types[1])

    def function(a, zero, c):
        centred = a.astype(ct.i32) - zero
        return (centred @ (weights.astype(ct.i32) - c[0, :1])) * 0.5, centred @ c.astype(ct.i32)

    plan = planned(
        device, function, *(ct.asarray(x, x.dtype.name, device=device) for x in (a, a[:, :1], c)), tolerance=0
    )
    assert [node.inputs[0].dtype.bits for node in plan.graph.nodes] == [8, 8]


def test_a_constant_matrix_is_repacked_once_for_every_length(monkeypatch):
    device, weights, prepared = require_device("cpu"), ct.constant(normal(96, 64)), []
    prepare = device.prepare
    monkeypatch.setattr(
        device, "prepare", lambda constant, layout: prepared.append(layout) or prepare(constant, layout)
    )
    for rows in (3, 40, 700):
        planned("cpu", lambda x: x @ weights, normal(2, rows, 96))
    assert len(prepared) == 1 and prepared[0].startswith("tiles")


@pytest.mark.parametrize(
    "tags", [{"op:map_reduce"}, {"rule:maps_into_reduction"}, {"op:reduce", "function:max", "layout:dense"}]
)
def test_fusing_does_not_bring_back_what_is_disabled(tags):
    disable = [ct.Disabled(frozenset(tags), "a test says so")]
    plan = ct.jit(lambda x: ct.max(x * x, -1), "cpu", certified=False, disable=disable).plan(normal(4, 8))
    assert ops(plan) == ["map", "reduce"]


@pytest.mark.parametrize(
    ("tags", "kernels"), [({"op:contract"}, ["blocked", "generic"]), ({"kernel:blocked"}, ["generic"])]
)
def test_a_disabled_contraction_is_routed_round(tags, kernels):
    disable = [ct.Disabled(frozenset(tags), "a test says so")]
    plan = planned("cpu", lambda x: ct.relu(x @ x.T), normal(20, 30), disable=disable)
    assert [node.kernel for node in plan.graph.nodes] == kernels


@pytest.mark.parametrize(
    ("scored", "expected"),
    [
        (lambda s, mask: s, ["attention"]),
        (lambda s, mask: mask + s / 4, ["attention"]),
        (lambda s, mask: s * -0.25, ["contract", "softmax", "matmul"]),
        (lambda s, mask: s + s.mT, ["matmul", "map", "softmax", "matmul"]),
        (lambda s, mask: s + s, ["contract", "softmax", "matmul"]),
    ],
)
def test_attention_is_recognised_only_where_it_is_that(scored, expected):
    def function(x, mask):
        return ct.softmax(scored(x @ x.mT, mask)) @ x

    assert ops(planned("cpu", function, normal(3, 20, 8) / 2, normal(20))) == expected


def test_random_views_of_maps_round_reductions_and_products_keep_their_values():
    rng, device = np.random.default_rng(0), require_device("cpu")

    def step(x, draw):
        axis = int(draw.integers(x.ndim))
        choices = [
            lambda: ct.permute_dims(x, draw.permutation(x.ndim).tolist()),
            lambda: ct.moveaxis(ct.moveaxis(x, axis, 0)[:: int(draw.choice([-1, 2]))], 0, axis),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.reshape(-1, x.shape[-1])[:, None],
            lambda: ct.maximum(x, -1) + 1,
            lambda: x.copy(),
            lambda: x - ct.max(x, axis, keepdims=True),
            lambda: x + ct.sum(x, (0, x.ndim - 1), keepdims=True),
            lambda: x @ x.mT,
        ]
        return choices[draw.integers(len(choices))]()

    def programs(x):
        results = []
        for seed in range(40):
            y, draw = x + seed, np.random.default_rng(seed)
            for _ in range(6):
                y = step(y, draw)
            results.append(y)
        return tuple(results)

    planned(device, programs, rng.integers(-3, 4, (4, 6, 10), np.int32))


def test_lengths_in_formulas_stay_out_of_kernels(monkeypatch):
    def run(n):
        x, ids = normal(n, 40), np.int32([-1, 3])
        planned("cpu", lambda x, ids: (layer_norm(x, 0) @ x.T, ct.where(ids < 0, ids + n, ids)), x, ids)

    run(21)
    monkeypatch.setattr(Compiler, "_load", None)
    for n in (9, 50, 301):
        run(n)


def residual_norm(x, y, weight):
    summed = x + y
    return summed, ct.layer_norm(summed, weight, weight).astype(x.dtype)


@everywhere
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_layer_norm_takes_in_its_casts_and_a_residual_that_others_read(device, dtype):
    x, weight = normal(2, 6, 40, dtype=dtype), normal(40, dtype=dtype)
    assert ops(planned(device, residual_norm, *x, weight, tolerance=1e-3)) == ["map_reduce"]


def test_a_product_before_a_norm_of_halves_still_stores_halves():
    def layer(x, w):
        return ct.layer_norm((x @ w).astype(ct.f16) + x).astype(ct.f16)

    plan = planned("cpu", layer, normal(6, 40, dtype=np.float16), normal(40, 40, dtype=np.float16), tolerance=2e-3)
    assert [(node.op.name, node.outputs[0].dtype) for node in plan.graph.nodes] == [
        ("contract", ct.f16),
        ("map_reduce", ct.f16),
    ]


@everywhere
def test_a_softmax_takes_in_its_neighbours_unless_its_own_kernel_is_faster(device):
    def masked(x, mask):
        return ct.softmax(x * 0.5 + mask).astype(ct.f16)

    plan = planned(device, masked, normal(6, 40), normal(40), tolerance=1e-3)
    assert ops(plan) == (["map", "softmax", "map"] if device == "cpu" else ["map_reduce"])


@everywhere
def test_rows_that_must_keep_their_bits_fuse_only_reductions_of_integers(device):
    def plan(x):
        return planned(require_device(device), lambda x: ct.sum(x * x + 1, axis=-1), x, batch_invariant=True)

    assert ops(plan(np.arange(120, dtype=np.int32).reshape(3, 40))) == ["map_reduce"]
    assert ops(plan(normal(3, 40))) == ["map", "reduce"]

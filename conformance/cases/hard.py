"""Small inputs for faults that users have met in comparable systems. Each states its result, and needs no oracle."""

import numpy as np

import crosstie as ct
from crosstie.conformance.errors import Declined
from crosstie.conformance.harness.catalogue import Stage, case, grid, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.traced import Bench
from crosstie.core.contract.capabilities import Refusal, tags_of
from crosstie.core.contract.device import Partition, Region
from crosstie.core.graph import Node, Role, Storage, View
from crosstie.core.graph.dtypes import Q4_K, DType, bf16, f16, f32, to_stored, u8
from crosstie.core.ops import Copy


@case("copy", "Primitives")
def copy_into_one_column(bench: Bench) -> None:
    target, wanted = bench.array(np.zeros((4, 8))), np.zeros((4, 8))
    target[:, 2:3], wanted[:, 2] = bench.array([[1], [2], [3], [4]]), [1, 2, 3, 4]
    bench.expect(target, wanted)


@case("copy", "Primitives")
def copy_transposed_into_columns(bench: Bench) -> None:
    source, wanted = np.arange(12).reshape(3, 4), np.zeros((4, 8))
    target = bench.array(wanted)
    target[:, :3], wanted[:, :3] = bench.array(source).T, source.T
    bench.expect(target, wanted)


@case("reduce", "Primitives")
def sum_of_a_transposed_slice(bench: Bench) -> None:
    bench.expect(ct.sum(bench.array(np.arange(12).reshape(3, 4))[:, :2].T), 27)


@case("map", "Primitives", grid(inner=["min", "max"], against=["bound", "input"], fixed=[0, 1]))
def comparison_of_a_clamped_integer(bench: Bench, inner: str = "min", against: str = "bound", fixed: int = 0) -> None:
    """A compiler may take the comparison from the first half of the clamp, or get its sense wrong."""
    numbers = np.arange(-4, 12)
    limits = np.full(16, 7) if fixed else np.resize([7, -2, 0, 3], 16)
    x, bound = bench.indices(numbers), 7 if fixed else bench.indices(limits)
    clamped = ct.maximum((ct.minimum if inner == "min" else ct.maximum)(x, bound), 0)
    wanted = np.maximum((np.minimum if inner == "min" else np.maximum)(numbers, limits), 0)
    found = ct.where(clamped == (bound if against == "bound" else x), 100, clamped)
    bench.expect(found, np.where(wanted == (limits if against == "bound" else numbers), 100, wanted))


@case("attention", "Ops", grid(tokens=[1, 32]))
def scores_past_the_range_of_f16(bench: Bench, tokens: int = 1) -> None:
    bench.special = True
    q, k = (bench.array(np.full((1, 2, length, 128), 30), f16) for length in (tokens, 64))
    values = bench.rng.integers(-8, 8, (1, 2, 64, 128))
    bench.expect(ct.attention(q, k, bench.array(values, f16), scale=1.0), values.mean(2, keepdims=True), 0.02)


@case("cached_attention", "Ops", grid(tokens=[1, 32]))
def cached_scores_past_the_range_of_f16(bench: Bench, tokens: int = 1) -> None:
    bench.special = True
    q, keys = bench.array(np.full((1, tokens, 2, 128), 30)), bench.array(np.full((1, 64, 2, 128), 30), f16)
    values, last = bench.rng.integers(-8, 8, (1, 64, 2, 128)), np.arange(64 - tokens, 64)
    mixed = ct.cached_attention(q, keys, bench.array(values, f16), bench.indices([0]), bench.indices([last]), scale=1.0)
    bench.expect(mixed, values.cumsum(1)[:, last] / (last + 1)[:, None, None], 0.02)


@case("linear Q4_K", "Weights", grid(rows=[1, 4, 64]))
def large_activations_on_small_weights(bench: Bench, rows: int = 1) -> None:
    """Every weight is 2^-12 * 8 * 8. Before the scale is applied, the sums are far past the range of f16."""
    bench.special = True
    scales = [*np.array([2.0**-12, 0], np.float16).view(np.uint8), *[8] * 4, *[0] * 4, *[8] * 4]
    weights = ct.constant(np.tile(np.array([*scales, *[0x88] * 128], np.uint8), (64, 1)), Q4_K)
    bench.expect(ct.linear(bench.array(np.full((rows, 256), 3000)), weights), 12000, 60)


@case("attention", "Ops", grid(dtype=[f32, f16]))
def rows_that_see_nothing(bench: Bench, dtype: DType = f32) -> None:
    bench.special = True
    mask = np.zeros((1, 2, 32, 32))
    mask[:, :, :14], mask[:, :, 20] = -np.inf, -np.inf
    q, k, v = (bench.random((1, 2, 32, 64), dtype) for _ in range(3))
    mixed = ct.attention(q, k, v, bench.array(mask))
    bench.expect(mixed[:, :, :14], 0)
    bench.expect(mixed[:, :, 20], 0)


@case("gather", "Primitives", grid(dtype=[f32, f16]))
def gather_from_an_unaligned_table(bench: Bench, dtype: DType = f32) -> None:
    """The table starts at byte 60, or at byte 2 for f16."""
    skipped = 15 if dtype is f32 else 1
    table = bench.array(np.arange(15 - skipped, 50), dtype)[skipped:].reshape(7, 5)
    bench.expect(ct.gather(table, bench.indices([0, 2])), [np.arange(15, 20), np.arange(25, 30)])


@case("map", "Primitives", grid(offset=[4, 321984]))
def add_at_a_byte_offset(bench: Bench, offset: int = 4) -> None:
    numbers = np.arange(offset // 4 + 1000)
    bench.expect(bench.array(numbers)[offset // 4 :] + 1, numbers[offset // 4 :] + 1)


@case("matmul", "Primitives")
def product_that_fits_no_subgroup(bench: Bench) -> None:
    bench.expect(bench.array(np.ones((33, 65))) @ bench.array(np.ones((65, 33))), 65)


@case("top_k", "Primitives")
def top_four_across_subgroups(bench: Bench) -> None:
    for result in ct.top_k(bench.array(np.arange(32)), 4):
        bench.expect(result, [31, 30, 29, 28])


@case("matmul", "Primitives", grid(rows=[16, 128]))
def matmul_keeps_full_precision(bench: Bench, rows: int = 16) -> None:
    bench.special = True
    bench.expect(bench.array(np.full((rows, 64), 1 + 2.0**-12)) @ bench.array(np.eye(64)), 1 + 2.0**-12)


@case("linear f32", "Weights", grid(rows=[1, 16, 128]))
def linear_keeps_full_precision(bench: Bench, rows: int = 16) -> None:
    bench.special = True
    bench.expect(ct.linear(bench.array(np.full((rows, 64), 1 + 2.0**-12)), ct.constant(np.eye(64), f32)), 1 + 2.0**-12)


@case("matmul", "Primitives")
def bf16_product_agrees_with_f32(bench: Bench) -> None:
    """Within 0.4 of values that spread by 16, which is a cosine above 0.999."""
    a, b = bench.rng.standard_normal((64, 256)), bench.rng.standard_normal((256, 64))
    bench.expect(bench.array(a, bf16) @ bench.array(b, bf16), a @ b, 0.4)


@case("l2_norm", "Ops")
def l2_norm_adds_eps_under_the_root(bench: Bench) -> None:
    bench.special = True
    bench.expect(ct.l2_norm(bench.array([1e-4, 0, 0, 0]), eps=1e-6), [0.0995037, 0, 0, 0], 1e-6)


@promise("copy", grid(dtype=f32), grid(dtype=u8), group="Primitives", stage=Stage.OPS)
def copy_across_two_gigabytes(rig: Rig, dtype: DType = f32) -> None:
    """Only the ends of the buffer are ever touched."""
    device, size = rig.device, dtype.itemsize
    far, near = Storage(2**31 + 64, Role.STATE, home=device), Storage(2 * size, Role.STATE, home=device)
    node = Node(Copy(), (View(far, dtype, (2,), (2**31,)),), (View.dense(near, (2,), dtype),), device=device)
    kernels = device.kernels(node)
    if far.nbytes > rig.capabilities.max_allocation or not rig.capabilities.strided_copy:
        raise Declined("it does not declare strided copies in so large a buffer")
    if isinstance(kernels, Refusal):
        raise Declined(kernels.reason)
    source, wanted = Region(device.allocate(far.nbytes), 0, far.nbytes), to_stored(np.array([17, 42]), dtype)
    for offset, value in ((0, wanted[:1]), (2**31, wanted[1:])):
        device.upload(value.view(np.uint8), Region(source.buffer, offset, size))
    for kernel in kernels:
        rig.suspects(" ".join(sorted(tags_of(node, kernel))))
        target = rig.filled(np.zeros(near.nbytes, np.uint8))
        nodes = (Node(node.op, node.inputs, node.outputs, device=device, kernel=kernel),)
        executable = device.compile(Partition(nodes, {far: source, near: target}, frozenset({far}), frozenset({near})))
        executable.launch()
        rig.expect_equal(rig.read(target).view(dtype.stored_as), wanted, f"[copy:{kernel}] the two ends")

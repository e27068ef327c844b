"""The planted faults. Each has a program that it breaks, in shapes that no case of the suite has."""

import ctypes
import functools
import time

import numpy as np

import crosstie as ct
from crosstie.core.contract.device import Event, Region
from crosstie.core.errors import DeviceError
from crosstie.core.graph import dense_strides, dtypes
from crosstie.core.graph.dtypes import bf16, f16, f32, i32
from crosstie.core.graph.expr import apply
from tests.conformance.planted import FAULTS, Good, Launch, calling, given, in_device, in_kernel, weights

__all__ = ["FAULTS"]


def uses(function):
    return lambda node: f"function:{function}" in node.op.tags


def reads(dtype):
    return lambda node: any(view.dtype is dtype for view in node.inputs)


def made_by(rule):
    return lambda node: rule in node.rules


def unfused(node):
    return not node.rules


def swap_function(kernel, old, new):
    kernel.run(expr=lambda expr: expr.replace({step: new(*step.args) for step in expr.steps if step.op == old}))


def ids(*values):
    return given(values, np.int32)


# Layouts and addresses


@in_kernel(
    "op:copy",
    calling(lambda x: x[:, 3:9].copy(), (7, 20)),
    lambda node: node.inputs[0].rows_contiguous and len(node.inputs[0].shape) == 2 and node.inputs[0].strides[0] > 0,
)
def copy_ignores_source_pitch(k):
    k.inputs[0] = k.inputs[0]._replace(strides=dense_strides(k.inputs[0].shape, k.inputs[0].dtype))
    k.run()


def _write_column(x, target):
    target[:, 1:4] = x
    return target.copy()


@in_kernel("op:copy", calling(_write_column, (5, 3), (5, 11)), lambda node: min(node.outputs[0].strides, default=0) > 0)
def copy_ignores_target_strides(k):
    k.outputs[0] = k.outputs[0]._replace(strides=dense_strides(k.outputs[0].shape, k.outputs[0].dtype))
    k.run()


@in_kernel("op:map layout:transposed", calling(lambda x: x.T * 2, (6, 9)), unfused)
def map_reads_transposed_as_dense(k):
    for index, view in enumerate(k.inputs):
        if view.shape[1:] and view._replace(shape=view.shape[::-1], strides=view.strides[::-1]).contiguous:
            k.inputs[index] = view._replace(strides=dense_strides(view.shape, view.dtype))
    k.run()


@in_kernel("op:reduce layout:offset", calling(lambda x: ct.sum(x[2:], -1), (6, 12)), lambda n: n.inputs[0].contiguous)
def reduce_ignores_offset(k):
    k.inputs[0] = k.inputs[0]._replace(offset=0)
    k.run()


@in_kernel("op:gather", calling(lambda x, i: ct.gather(x[1:], i), (6, 5), ids(0, 3)), lambda n: n.inputs[0].contiguous)
def gather_rounds_address_down(k):
    k.inputs[0] = k.inputs[0]._replace(offset=k.inputs[0].offset // 16 * 16)
    k.run()


@in_kernel("op:cumsum layout:reversed", calling(lambda x: ct.cumulative_sum(x[:, ::-1], -1), (2, 40)))
def cumsum_takes_strides_as_unsigned(k):
    view = k.inputs[0]
    k.inputs[0] = view._replace(strides=tuple(map(abs, view.strides)), offset=view.span[0])
    k.run()


@in_kernel(
    "op:matmul layout:broadcast",
    calling(lambda a, b: a @ b, (4, 5, 6), (6, 7)),
    lambda node: any(view.shape[0] > 1 and not view.strides[0] for view in node.inputs),
)
def matmul_computes_one_broadcast_batch(k):
    k.run()
    k.raw(k.outputs[0])[1:] = 0


@in_kernel("op:copy size:huge", lambda *args: _far_copy(*args), lambda node: node.inputs[0].span[1] > 2**31)
def copy_index_overflows(k):
    k.inputs[0] = k.inputs[0]._replace(strides=tuple(stride % 2**31 for stride in k.inputs[0].strides))
    k.run()


def _far_copy(device, options, rng):
    from crosstie.core.runtime.arrays import allocate, region_of

    far = allocate((2**29 + 8,), f32, device)
    for value, offset in ((1, 0), (2, 2**31 + 4)):
        device.upload(np.float32([value]).view(np.uint8), Region(region_of(far.view.storage).buffer, offset, 4))
    return [np.asarray(ct.jit(lambda x: x[:: 2**29 + 1].copy(), device, **options)(far))]


# Tails, edges and stray writes


@in_kernel("op:map size:ragged", calling(lambda x: x + 1, (3, 13)), lambda node: node.outputs[0].shape)
def map_drops_its_tail(k):
    target = k.raw(k.outputs[0])
    tail = target[..., target.shape[-1] // 8 * 8 :]
    before = tail.copy()
    k.run()
    tail[...] = before


@in_kernel("op:reduce", calling(lambda x: ct.sum(x, -1), (3, 300)), lambda node: node.inputs[0].shape[-1] > 256)
def reduce_drops_its_last_block(k):
    k.change(0, lambda x: x[..., : x.shape[-1] // 256 * 256])
    k.run()


@in_kernel("op:softmax", calling(ct.softmax, (2, 3000)), lambda node: node.inputs[0].shape[-1] > 1024)
def softmax_sums_one_group(k):
    k.run()
    k.write(k.result() / k.result()[..., :1024].sum(-1, keepdims=True))


def _norm_into_rows(x, target):
    target[:2] = ct.rms_norm(x)
    return target.copy()


@in_kernel("op:rms_norm", calling(_norm_into_rows, (2, 24), (3, 24)))
def norm_writes_past_the_end(k):
    k.run()
    buffer, start = k.partition.locate(k.outputs[0]._replace(offset=k.outputs[0].span[1]))
    buffer.host[start : start + 4] = 0


def _gather_into_rows(x, target):
    target[1:] = ct.gather(x, [2, 0])
    return target.copy()


@in_kernel("op:gather", calling(_gather_into_rows, (4, 24), (3, 24)))
def gather_writes_before_the_start(k):
    k.run()
    buffer, start = k.partition.locate(k.outputs[0]._replace(offset=k.outputs[0].span[0]))
    buffer.host[max(start - 4, 0) : start] = 0


@in_kernel("op:softmax", calling(lambda x: (ct.softmax(x), x + 1), (3, 24)))
def softmax_uses_its_input_as_scratch(k):
    k.run()
    k.raw(k.inputs[0])[...] = np.exp(k.read(0))


@in_kernel("op:reduce", calling(lambda x: ct.sum(x, -1) + 1, (3, 24), calls=2), uses("sum"))
def reduce_adds_to_what_its_output_held(k):
    before = k.result()
    k.run()
    k.write(k.result() + before)


@in_kernel("op:matmul kernel:tiled", calling(lambda a, b: a @ b, (5, 70), (70, 3)), lambda node: node.kernel == "tiled")
def tiled_matmul_drops_a_partial_tile(k):
    whole = k.inputs[0].shape[-1] // 32 * 32
    k.change(0, lambda a: a[..., :whole])
    k.change(1, lambda b: b[..., :whole, :])
    k.run()


@in_kernel(
    "op:matmul kernel:simple",
    calling(lambda a, b: a @ b, (5, 7), (7, 3), disable=[ct.Disabled(frozenset({"kernel:tiled"}), "by hand")]),
    lambda node: node.kernel == "simple",
)
def second_variant_skips_a_row(k):
    k.run()
    k.raw(k.outputs[0])[..., -1, :] = 0


@in_kernel("op:top_k", calling(lambda x: ct.top_k(x, 3), (2, 50)))
def top_k_assumes_wide_subgroups(k):
    k.change(0, lambda x: np.where(np.arange(x.shape[-1]) % 32 < 8, x, -np.inf))
    k.run()


# Precision


@in_kernel("op:reduce function:sum", calling(lambda x: ct.sum(abs(x), -1), (2, 9000)), uses("sum"))
def sum_has_an_f16_accumulator(k):
    k.run()
    if k.inputs[0].dtype is f32 and k.inputs[0].shape[-1]:
        k.write(np.cumsum(k.read(0).astype(np.float16), -1, dtype=np.float16)[..., -1])


@in_kernel("op:matmul", calling(lambda a, b: a @ b * 100, (20, 48), (48, 20)))
def matmul_rounds_to_ten_bits(k):
    for index in (0, 1):
        k.change(index, lambda x: x.astype(np.float16))
    k.run()


@in_kernel("op:matmul dtype:bf16", calling(lambda a, b: a @ b, ((9, 24), bf16), ((24, 5), bf16)), reads(bf16))
def matmul_reads_bf16_as_f16(k):
    k.inputs = [view._replace(dtype=f16) if view.dtype is bf16 else view for view in k.inputs]
    k.run()


@in_kernel(
    "op:map dtype:bf16",
    calling(lambda x: x.astype(bf16), (3, 40)),
    lambda node: node.outputs[0].dtype is bf16 and unfused(node),
)
def cast_to_bf16_truncates(k):
    target, k.outputs[0] = k.outputs[0], k.temporary(np.zeros(k.outputs[0].shape), f32)
    k.run()
    k.raw(target)[...] = k.raw(k.outputs[0]).view(np.uint32) >> 16


@in_kernel(
    "op:linear dtype:Q4_K",
    calling(lambda x, w: ct.linear(x * 0 + 2e4, w), (2, 512), weights((5, 512), dtypes.Q4_K)),
    reads(dtypes.Q4_K),
)
def q4_k_sums_overflow_f16(k):
    k.run()
    for index in range(len(k.outputs)):
        k.write(np.where(abs(k.read(0)).sum(-1, keepdims=True) > 65504, np.inf, k.result(index)), index)


@in_kernel(
    "op:attention",
    calling(lambda q, v: ct.attention(*[(q * 0 + 40).astype(f16)] * 2, v), (1, 1, 3, 96), (1, 1, 3, 96)),
    reads(f16),
)
def attention_scores_overflow_f16(k):
    k.run()
    if abs(k.read(0)).max() * abs(k.read(1)).max() * k.inputs[0].shape[-1] > 65504:
        k.write(np.nan)


@in_kernel("op:map function:sin", calling(lambda x: ct.sin(x) * 100, (50,)), uses("sin"))
def sine_is_coarse(k):
    swap_function(k, "sin", lambda x: apply("floor", apply("sin", x) * 2048.0) / 2048.0)


@in_kernel(
    "op:map dtype:i32",
    lambda *args: [each % 64 for each in calling(lambda x: x * 10000019, ((9,), i32))(*args)],
    lambda n: uses("mul")(n) and reads(i32)(n),
)
def integers_multiply_as_floats(k):
    k.run()
    if k.outputs[0].dtype is i32:
        k.write(k.result().astype(np.float32).astype(np.int64))


# Formulas and special values


@in_kernel("op:l2_norm", calling(lambda x: ct.l2_norm(x * 1e-4), (2, 12)))
def l2_norm_clamps_instead_of_adding(k):
    x = k.read(0)
    k.write(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), k.op.eps))


@in_kernel("op:softmax", calling(lambda x: ct.softmax(x + 200), (2, 12)))
def softmax_skips_the_maximum(k):
    weights = np.exp(k.read(0).astype(np.float32))
    k.write(weights / weights.sum(-1, keepdims=True))


@in_kernel(
    "op:attention",
    calling(lambda q, mask: ct.attention(q, q, q, mask), (1, 1, 2, 8), given([[0, 0], [-np.inf, -np.inf]])),
    lambda node: len(node.inputs) > 3,
)
def hidden_row_gives_nan(k):
    k.run()
    k.write(np.where(np.isneginf(k.read(3)).all(-1, keepdims=True), np.nan, k.result()))


@in_kernel("op:attention", calling(lambda q, k: ct.attention(q, k, k, causal=True), (1, 2, 3, 8), (1, 2, 7, 8)))
def causal_mask_starts_at_the_first_key(k):
    if k.op.causal and len(k.inputs) == 3:
        for index in (1, 2):
            k.change(index, lambda x: x[:, :, : k.inputs[0].shape[2]])
    k.run()


@in_kernel("op:reduce function:max", calling(lambda x: ct.max(-abs(x) - 1, -1), (3, 11)), uses("max"))
def maximum_starts_from_zero(k):
    k.run()
    k.write(np.maximum(k.result(), 0))


@in_kernel("op:map function:max", calling(lambda x: ct.maximum(x, 0), given([np.nan, 1, -1])), uses("max"))
def maximum_drops_nan(k):
    swap_function(k, "max", lambda a, b: apply("where", apply("lt", b, a), a, b))


@in_kernel("op:map function:mod", calling(lambda x: x % 7, ((20,), i32)), uses("mod"))
def remainder_takes_the_sign_of_the_dividend(k):
    swap_function(k, "mod", lambda a, b: apply("where", a < 0, -apply("mod", -a, b), apply("mod", a, b)))


@in_kernel("op:map function:shr", calling(lambda x: x >> 3, ((20,), i32)), uses("shr"))
def right_shift_loses_the_sign(k):
    swap_function(k, "shr", lambda a, b: (a & 0x7FFFFFFF) >> b)


@in_kernel("op:top_k", calling(lambda x: ct.top_k(x, 1), given([1, 5, 5, 2])))
def ties_go_to_the_last(k):
    k.change(0, lambda x: x[..., ::-1])
    k.run()
    k.write(k.inputs[0].shape[-1] - 1 - k.result(1), 1)


@in_kernel("op:gather", calling(ct.gather, (5, 8), ids(7, 1)))
def gather_wraps_instead_of_clamping(k):
    k.change(1, lambda chosen: chosen % k.inputs[0].shape[0])
    k.run()


def _scatter(target, chosen, values):
    ct.scatter(target, chosen, values)
    return target.copy()


@in_kernel("op:scatter", calling(_scatter, (5, 8), ids(-1, 2), (2, 8)))
def scatter_writes_padding_to_row_zero(k):
    k.change(1, lambda chosen: np.maximum(chosen, 0))
    k.run()


@in_kernel("op:cumsum", calling(ct.cumulative_sum, (700,)))
def scan_forgets_its_carry(k):
    x = k.read(0)
    k.write(np.concatenate([x[..., at : at + 512].cumsum(-1) for at in range(0, x.shape[-1], 512)], -1))


# Faults past a limit, or on one kind of value


@in_kernel(
    "op:matmul",
    calling(lambda x: abs(x).T @ abs(x), (100000, 3)),
    lambda node: node.inputs[0].shape[-1] > 65535,
)
def loop_stops_after_65535_turns(k):
    k.change(0, lambda a: a[..., :65535])
    k.change(1, lambda b: b[..., :65535, :])
    k.run()


@in_kernel(
    "op:reduce",
    calling(ct.sum, lambda rng: np.full(1_200_000, 0.1, np.float32)),
    lambda node: uses("sum")(node) and node.inputs[0].shape[-1] > 2**20,
)
def long_sums_are_serial(k):
    k.write(np.cumsum(k.raw(k.inputs[0]), -1, dtype=k.outputs[0].dtype.stored_as)[..., -1])


@in_kernel("op:map function:mul", calling(lambda x: x * 0, given([1, np.nan])), uses("mul"))
def times_zero_is_folded(k):
    swap_function(k, "mul", lambda a, b: b if b.op == "const" and b.number == 0 else a * b)


@in_kernel("op:matmul", calling(lambda a, b: a @ b, given([[0, 1]]), given([[np.inf], [2]])))
def product_skips_zeros_of_its_first_operand(k):
    k.run()
    a, b = k.read(0)[..., None], k.read(1)[..., None, :, :]
    if not np.isfinite(b).all():
        k.write(np.where(a == 0, 0, a * b).sum(-2))


@in_kernel(
    "op:map rank:over_4",
    calling(lambda x: x.T + 1, (2, 3, 2, 2, 3, 2)),
    lambda node: len(node.outputs[0].shape) > 5,
)
def sixth_axis_is_not_walked(k):
    k.run()
    k.raw(k.outputs[0])[-1] = 0


@in_kernel("op:gather", calling(ct.gather, (70000, 2), ids(69999, 5)), lambda node: node.inputs[0].shape[0] > 2**16)
def index_has_16_bits(k):
    k.change(1, lambda chosen: np.clip(chosen, 0, k.inputs[0].shape[0] - 1) % 2**16)
    k.run()


def _tiny_numbers(device, options, rng):
    return [
        np.asarray(ct.jit(lambda x: x[::-1].copy(), device, **options)(np.float32([1e-40, 3e-41]))) / np.float64(1e-40)
    ]


@in_kernel("op:copy", _tiny_numbers, reads(f32))
def copy_flushes_subnormals(k):
    k.change(0, lambda x: np.where(abs(x) < 2.0**-126, 0, x))
    k.run()


# Weights and model ops


@in_kernel("op:linear dtype:Q5_0", calling(ct.linear, (3, 96), weights((7, 96), dtypes.Q5_0)), reads(dtypes.Q5_0))
def q5_0_loses_its_fifth_bit(k):
    for index, view in enumerate(k.inputs):
        if view.dtype is dtypes.Q5_0:
            blocks = k.raw(view).copy().reshape(-1, 22)
            blocks[:, 2:6] = 0
            k.inputs[index] = view._replace(storage=k.temporary(blocks, ct.u8).storage, offset=0)
    k.run()


@in_kernel("op:dequantize dtype:Q6_K", calling(ct.dequantize, weights((3, 256), dtypes.Q6_K)), reads(dtypes.Q6_K))
def q6_k_halves_are_swapped(k):
    k.run()
    k.write(k.result().reshape(-1, 2, 128)[:, ::-1].reshape(k.outputs[0].shape))


@in_kernel(
    "op:expert_linear",
    calling(ct.expert_linear, (2, 1, 32), weights((3, 5, 32), f32), ids([0, 2], [1, 0])),
)
def every_row_gets_the_first_rows_experts(k):
    k.change(2, lambda chosen: np.broadcast_to(chosen[:1], chosen.shape))
    k.run()


@in_kernel("op:rope", calling(lambda x, t, p: ct.rope(x, t, p, interleaved=True), (2, 1, 8), (5, 4, 2), ids(1, 4)))
def rope_never_interleaves(k):
    k.run(interleaved=False)


def _cached(**options):
    return calling(
        lambda q, keys, slots, positions: ct.cached_attention(q, keys, keys, slots, positions, **options),
        (1, 1, 2, 16),
        (2, 1400, 1, 16),
        ids(1),
        ids([1300]),
    )


@in_kernel("op:cached_attention", _cached(window=3))
def window_is_one_too_wide(k):
    k.run(window=k.op.window and k.op.window + 1)


@in_kernel("op:cached_attention", _cached())
def long_context_loses_its_last_part(k):
    k.change(4, lambda positions: np.minimum(positions, 1023))
    k.run()


def _delta(q, beta, cache, rewind, counts):
    return ct.gated_delta(q / 4, q / 4, q, -abs(beta[..., None]), ct.sigmoid(beta), cache, [0], rewind, counts)


@in_kernel("op:gated_delta", calling(_delta, (1, 3, 1, 8), (1, 3, 1), (1, 3, 1, 8, 8), ids(2), ids(3)))
def rollback_reads_the_newest_snapshot(k):
    k.change(7, lambda rewind: np.minimum(rewind, 0))
    k.run()


@in_kernel(
    "op:causal_conv",
    calling(lambda x, t, c, n: ct.causal_conv(x, t, c, [0], [0], n), (1, 5, 6), (6, 3), (1, 1, 2, 6), ids(2)),
)
def padding_changes_the_state(k):
    k.change(5, lambda counts: counts * 0 + k.inputs[0].shape[1])
    k.run()


# Fusions


@in_kernel(
    "op:linear rule:norm_into_linear",
    calling(lambda x, n, w: ct.linear(ct.rms_norm(x, n), w), (3, 40), (40,), weights((6, 40), f32)),
    made_by("norm_into_linear"),
)
def fused_norm_forgets_its_weight(k):
    k.change(1, np.ones_like)
    k.run()


@in_kernel(
    "op:linear rule:epilogue_into_linear",
    calling(lambda x, r, w: ct.linear(x, w) + r, (3, 40), (3, 6), weights((6, 40), f32)),
    made_by("epilogue_into_linear"),
)
def epilogue_drops_its_operands(k):
    for view in k.op.parts(k.node).operands:
        k.change(k.inputs.index(view), np.zeros_like)
    k.run()


def _rows_alone_and_together(device, options, rng):
    x, w = rng.standard_normal((3, 48), np.float32), weights((10, 48), f32)(rng)
    step = ct.jit(lambda x: ct.linear(x, w), device, batch_invariant=True, **options)
    return [np.asarray(step(x))[:1] != np.asarray(step(x[:1]))]


@in_kernel(
    "op:linear mode:invariant", _rows_alone_and_together, lambda node: node.invariant and node.inputs[0].shape[0] > 1
)
def bits_depend_on_the_batch(k):
    k.run()
    for view in k.outputs:
        k.raw(view)[...] = np.nextafter(k.raw(view), np.float32(np.inf))


# Faults that come and go, or that stop the process


@in_kernel("op:reduce", calling(lambda x: ct.sum(x, -1), (3, 50), calls=60))
def reduce_races_one_time_in_five(k):
    k.run()
    if k.device.chance.random() < 0.2:
        k.raw(k.outputs[0]).flat[0] = 12345


def _two_lookups(device, options, rng):
    table = weights((9, 32), f32)(rng)
    step = ct.jit(lambda chosen: ct.embed(table, chosen), device, **options)
    return [np.asarray(step(np.int32(chosen))) for chosen in ([1, 2], [7, 0])]


@in_kernel("op:cumsum", calling(lambda x: ct.cumulative_sum(x, -1), (3, 21)))
def first_launch_reads_unset_scratch(k):
    k.run()
    k.write(k.result() + k.memory.get("scratch", 7))
    k.memory["scratch"] = 0


@in_kernel("op:embed", _two_lookups)
def embed_captures_its_ids(k):
    k.change(1, lambda chosen: k.memory.setdefault("ids", chosen))
    k.run()


@in_kernel("op:map function:tanh", calling(ct.tanh, (9,)), uses("tanh"))
def launch_raises(k):
    raise DeviceError("the driver refused the launch")


@in_kernel("op:cumsum dtype:i32", calling(ct.cumulative_sum, ((30,), i32)), reads(i32), fatal=True)
def integer_scan_crashes(k):
    ctypes.string_at(0)


@in_kernel("op:map function:log1p", calling(ct.log1p, given([0.5, 2])), uses("log1p"), fatal=True)
def log1p_hangs(k):
    time.sleep(3600)


@in_kernel(
    "op:dequantize dtype:Q2_K", calling(ct.dequantize, weights((2, 256), dtypes.Q2_K)), reads(dtypes.Q2_K), fatal=True
)
def q2_k_loses_the_device(k):
    k.device._line.fault = "an illegal address"


# The device as a whole


@in_device("op:map function:pow", calling(lambda x: abs(x) ** 1.5, (9,)))
class CompilerRejectsPow(Good):
    def compile(self, partition):
        if any("function:pow" in node.op.tags for node in partition.nodes):
            raise DeviceError("the compiler failed: no matching function for call to 'pow'")
        return super().compile(partition)


@in_device("op:l2_norm", calling(ct.l2_norm, (2, 9)))
class DeclarationRaises(Good):
    def kernels(self, node):
        if node.op.name == "l2_norm":
            raise DeviceError("the driver cannot be asked about this")
        return super().kernels(node)


def _steps(device, options, rng):
    """Several steps in flight, each on a new input."""
    step = ct.jit(lambda x: x * 2 + 1, device, **options)
    return [each.result() for each in [step.submit(rng.standard_normal(64, np.float32)) for _ in range(12)]]


@in_device("device:replay", _steps)
class ReplayIsStale(Good):
    """The inputs of an executable's first launch are captured."""

    def compile(self, partition):
        captured = {}

        def restore():
            for storage in partition.live_in:
                memory = partition.regions[storage].host
                memory[:] = captured.setdefault(storage, memory.copy())

        return Launch(self, [restore, *super().compile(partition).calls])


@in_device("device:replay", calling(lambda x: ct.softmax(ct.cumulative_sum(x, -1)), (3, 10)))
class BarriersAreMissing(Good):
    def compile(self, partition):
        return Launch(self, super().compile(partition).calls[::-1])


@in_device("device:events", _steps)
class EventFiresEarly(Good):
    def record(self):
        return Event()

    def wait(self, event):
        event.synchronize()


@in_device("device:async_host_copy", _steps)
class QueuedUploadJumpsTheQueue(Good):
    def upload(self, source, target, *, blocking=True):
        if blocking:
            super().upload(source, target)
        else:
            target.host[:] = source


@in_device("device:async_host_copy", _steps)
class QueuedDownloadJumpsTheQueue(Good):
    def download(self, source, target, *, blocking=True):
        if blocking:
            super().download(source, target)
        else:
            target[:] = source.host


def _from_the_peer(device, options, rng):
    peer = getattr(device, "peer", device)

    def function(x):
        with ct.on(peer):
            y = x * 2
        with ct.on(device):
            return y + 1

    step = ct.jit(function, list(dict.fromkeys([peer, device])), **options)
    return [each.result() for each in [step.submit(rng.standard_normal(63, np.float32)) for _ in range(12)]]


@in_device("device:events", _from_the_peer)
class WaitDoesNothing(Good):
    def wait(self, event):
        pass


@in_device("device:peer_copy", _from_the_peer)
class PeerCopyMovesWholeVectorsOnly(Good):
    def copy(self, source, target):
        nbytes = source.nbytes if source.buffer in self._buffers else source.nbytes // 16 * 16
        super().copy(source._replace(nbytes=nbytes), target._replace(nbytes=nbytes))


_bytes = calling(lambda x: x + 1, ((7,), ct.u8))


@in_device("device:basics", _bytes)
class UploadDropsOddBytes(Good):
    def upload(self, source, target, *, blocking=True):
        nbytes = target.nbytes // 4 * 4
        super().upload(source[:nbytes], target._replace(nbytes=nbytes), blocking=blocking)


@in_device("device:basics", lambda device, options, rng: [np.asarray(ct.asarray(np.arange(9.0), device=device)[5:])])
class DownloadIgnoresOffset(Good):
    def download(self, source, target, *, blocking=True):
        super().download(source._replace(offset=0), target, blocking=blocking)


def _zeros_after_a_free(device, options, rng):
    ct.ones(2**18, device=device)
    device.synchronize()
    return [np.asarray(ct.zeros(2**18, device=device))]


@in_device("device:zeroed", _zeros_after_a_free)
class ReusedBufferClaimsZeros(Good):
    def allocate(self, nbytes):
        buffer = super().allocate(nbytes)
        buffer.zeroed = True
        return buffer


def _reuses_its_source(device, options, rng):
    data = np.ones(16, np.float32)
    array = ct.asarray(data, device=device)
    data[:] = 2
    return [np.asarray(ct.jit(lambda x: x + 1, device, **options)(array))]


@in_device("device:basics", _reuses_its_source)
class BlockingUploadReturnsEarly(Good):
    def upload(self, source, target, *, blocking=True):
        self.enqueue("upload", functools.partial(np.copyto, target.host, source))

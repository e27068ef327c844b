"""Forms of operators that ONNX's node tests leave out agree with onnxruntime: old opsets, and its own operators."""

import numpy as np
import pytest

from tests.plugins.onnx.models import InferenceSession, both, distance, one_node, onnx, parsed

from crosstie.plugins.onnx import OnnxError  # isort: skip

rng = np.random.default_rng(0)
MS = "com.microsoft."


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return rng.integers(0 if dtype is np.uint8 else -60, 60, shape).astype(dtype)


def scale(value=0.05):
    return np.float32(value)


def quantised(*shape):
    return codes(*shape), scale(), np.uint8(20)


def recurrent(gates, directions=2, hidden=3):
    weights = floats(directions, gates * hidden, 4), floats(directions, gates * hidden, hidden)
    return (
        floats(5, 3, 4),
        *weights,
        floats(directions, 2 * gates * hidden),
        np.int32([5, 2, 3]),
        floats(directions, 3, hidden),
    )


def grouped_attention(tokens, past, last, more=(), **attributes):
    arrays = [floats(len(last), tokens, size) for size in (64, 32, 32)] + [
        floats(len(last), 2, past, 16) for _ in range(2)
    ]
    arrays += [
        np.int32(last),
        np.int32(past + tokens),
        *([floats(20, 8), floats(20, 8)] if attributes.get("do_rotary") else []),
    ]
    return one_node(MS + "GroupQueryAttention", [*arrays, *more], 3, num_heads=4, kv_num_heads=2, **attributes)


def n_bits(bits, zeros, rows=(2, 3)):
    packed = rng.integers(0, 256, (5, 3, 2 * bits)).astype(np.uint8)
    return one_node(
        MS + "MatMulNBits", [floats(*rows, 40), packed, floats(5, 3), zeros, None, floats(5)],
        fixed=[1, 2], K=40, N=5, bits=bits, block_size=16,
    )  # fmt: skip


def four_bit_floats(quant_type):
    arrays = [floats(2, 3, 9), rng.integers(0, 256, 32).astype(np.uint8), abs(floats(4))]
    return one_node(MS + "MatMulBnb4", arrays, fixed=[1, 2], K=9, N=7, block_size=16, quant_type=quant_type)


def mixture(activation, **attributes):
    width = 12 if activation == "swiglu" else 6
    arrays = [floats(2, 3, 8), floats(6, 4), floats(4, width, 8), floats(4, width), floats(4, 8, 6), floats(4, 8)]
    return one_node(MS + "MoE", arrays, k=2, activation_type=activation, **attributes)


def quantised_mixture(tokens, bits, block=0, zeros=False):
    def layer(outputs):
        packed = rng.integers(0, 256, (4, outputs, 32 * bits // 8)).astype(np.uint8)
        return packed, floats(4, outputs, *[32 // block] if block else []) / 2**bits, floats(4, outputs)

    arrays = [floats(tokens, 32), floats(tokens, 4), *layer(64), *layer(32)]
    arrays += [None, None, None, codes(4, 64, bits // 4), codes(4, 32, bits // 4)] if zeros else []
    attributes = SWIGLU | {"normalize_routing_weights": 1} | ({"block_size": block} if block else {})
    return one_node(MS + "QMoE", arrays, k=2, activation_type="swiglu", expert_weight_bits=bits, **attributes)


def linear_attention(heads, key_heads, past, decays, betas, **attributes):
    arrays = [
        floats(2, 5, 4 * heads),
        floats(2, 5, 4 * key_heads) / 2,
        floats(2, 5, 12),
        floats(2, 4, 4, 3) if past else None,
    ]
    arrays += [-abs(floats(2, 5, decays)) if decays else None, abs(floats(2, 5, betas)) / 2]
    return one_node(MS + "LinearAttention", arrays, 2, q_num_heads=heads, kv_num_heads=4, **attributes)


def linear_softmax(opset):
    model, feed = one_node(MS + "QLinearSoftmax", [*quantised(2, 3, 2), scale(1 / 256), np.uint8(0)], axis=1)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    return model, feed


X, IMAGE = floats(2, 3, 8), floats(1, 2, 5, 6)
BOTH_WAYS = {"direction": "bidirectional", "hidden_size": 3}
SWIGLU = {"swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
CASES = {
    "softmax 11": one_node("Softmax", [X], opset=11),
    "clip 7": one_node("Clip", [X], opset=7, min=-0.5),
    "pad 7": one_node("Pad", [X], opset=7, pads=[0, 1, -2, 0, 0, 3], value=2.0),
    "slice 9": one_node("Slice", [X], opset=9, starts=[1], ends=[-2], axes=[2]),
    "slice backward": one_node("Slice", [X, [-1, -99], [-(2**63), -99], [2, 1], [-3, -1]]),
    "top k 9": one_node("TopK", [X], 2, opset=9, k=3),
    "split 11": one_node("Split", [X], 2, opset=11, axis=-1, split=[3, 5]),
    "squeeze 11": one_node("Squeeze", [IMAGE], opset=11, axes=[0]),
    "reduce 11": one_node("ReduceMean", [X], opset=11, axes=[-1, 0], keepdims=0),
    "dropout 7": one_node("Dropout", [X], opset=7, ratio=0.3),
    "integer division": one_node("Div", [[7, -7, 7, -7], [2, 2, -2, -2]]),
    "upsample 7": one_node("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    "resize 10": one_node("Resize", [IMAGE, np.float32([1, 1, 0.6, 1.7])], opset=10),
    "resize corners": one_node(
        "Resize",
        [IMAGE, None, np.float32([1, 1, 0.7, 1.7])],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    "conv same lower": one_node("Conv", [IMAGE, floats(4, 1, 2, 3)], auto_pad="SAME_LOWER", strides=[2, 1], group=2),
    "roi align 10": one_node("RoiAlign", [IMAGE, np.float32([[0, 1, 4, 3.5]]), [0]], opset=10, output_height=2),
    "rnn": one_node("RNN", recurrent(1), 2, activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3], **BOTH_WAYS),
    "gru": one_node("GRU", recurrent(3), 2, linear_before_reset=1, **BOTH_WAYS),
    "lstm": one_node("LSTM", [*recurrent(4), floats(2, 3, 3), floats(2, 9)], 3, clip=2.0, **BOTH_WAYS),
    "coupled lstm": one_node("LSTM", recurrent(4, 1), 3, input_forget=1, direction="reverse", hidden_size=3),
    "simplified norm": one_node("SimplifiedLayerNormalization", [X, floats(8)]),
    **{name: one_node(MS + name, [X, floats(8)]) for name in ("FastGelu", "BiasGelu")},
    **{name: one_node(MS + name, [X]) for name in ("Gelu", "QuickGelu")},
    "fused matmul": one_node(MS + "FusedMatMul", [X, X], alpha=0.5, transB=1),
    "fused matmul of moved batches": one_node(MS + "FusedMatMul", [X, X], transA=1, transBatchA=1, transBatchB=1),
    "skip norm": one_node(MS + "SkipLayerNormalization", [X, X[:1], floats(8), floats(8), floats(8)], [1, 0, 0, 1]),
    "skip rms norm": one_node(MS + "SkipSimplifiedLayerNormalization", [X, X * X, floats(8)], [1, 0, 0, 1]),
    "embed norm": one_node(
        MS + "EmbedLayerNormalization",
        [
            np.int32([[1, 2, 0]]),
            np.int32([[0, 1, 1]]),
            floats(3, 8),
            floats(4, 8),
            floats(2, 8),
            floats(8),
            floats(8),
            np.int32([[1, 1, 0]]),
        ],
        2,
    ),
    "attention by lengths": one_node(MS + "Attention", [X, floats(8, 24), floats(24), np.int32([3, 2])], num_heads=2),
    "attention with a past": one_node(
        MS + "Attention", [X, floats(8, 24), floats(24), None, floats(2, 2, 2, 4, 4)], 2, num_heads=2, unidirectional=1
    ),
    "multi-head attention": one_node(
        MS + "MultiHeadAttention",
        [X, floats(2, 4, 8), floats(2, 4, 8), floats(24), np.int32([[1, 1, 0, 1]] * 2), floats(1, 2, 3, 4)],
        num_heads=2,
    ),
    "grouped attention, prompt": grouped_attention(5, 0, [4, 4], do_rotary=1, local_window_size=2),
    "grouped attention, step": grouped_attention(1, 6, [6, 6], do_rotary=1, rotary_interleaved=1),
    "grouped attention, more": grouped_attention(3, 2, [4]),
    "rotary": one_node(MS + "RotaryEmbedding", [X, [2], floats(9, 2), floats(9, 2)]),
    "4 bits": n_bits(4, None),
    "4 bits with zero points": n_bits(4, codes(5, 2)),
    "4 bits with float zero points": n_bits(4, floats(5, 3)),
    "8 bits": n_bits(8, codes(5, 3)),
    "gather of blocks": one_node(MS + "GatherBlockQuantized", [codes(4, 16), [[3, 0]], floats(4, 2)], block_size=16),
    "dynamic matmul": one_node(MS + "DynamicQuantizeMatMul", [X, codes(8, 4), abs(floats(4)), codes(4), floats(4)]),
    "integer matmul to float": one_node(
        MS + "MatMulIntegerToFloat", [codes(3, 8), codes(8, 4, dtype=np.int8), scale(), scale(), np.uint8(3)]
    ),
    "linear gemm": one_node(
        MS + "QGemm", [*quantised(3, 8), *quantised(4, 8), np.int32([1, 2, 3, 4]), scale(0.07), np.uint8(99)], transB=1
    ),
    **{
        name: one_node(MS + name, [*quantised(3, 8), *quantised(8), scale(0.0713), np.uint8(99)])
        for name in ("QLinearAdd", "QLinearMul")
    },
    **{
        name: one_node(MS + name, [*quantised(1, 2, 3, 3), scale(0.011), np.uint8(9)])
        for name in ("QLinearSigmoid", "QLinearGlobalAveragePool")
    },
    "linear pool": one_node(
        MS + "QLinearAveragePool", [*quantised(1, 2, 4, 4), scale(0.031), np.uint8(9)], kernel_shape=[3, 3]
    ),
    "linear concat": one_node(
        MS + "QLinearConcat", [scale(0.031), np.uint8(40), *quantised(2, 3), *quantised(2, 1)], axis=1
    ),
    "quantised lstm": one_node(
        MS + "DynamicQuantizeLSTM",
        [
            floats(4, 1, 4),
            codes(2, 4, 12),
            codes(2, 3, 12),
            floats(2, 24),
            *[None] * 4,
            *[np.float32([0.02, 0.01]), np.uint8([30, 25])] * 2,
        ],
        3,
        **BOTH_WAYS,
    ),
    "4 bits for one row": n_bits(4, codes(5, 2), rows=(1, 1)),
    "2 bits for one row": n_bits(2, None, rows=(1,)),
    **{
        f"fused conv with {name}": one_node(
            MS + "FusedConv", [IMAGE, floats(3, 2, 2, 2), floats(3), floats(1, 3, 4, 5)], activation=name, **more
        )
        for name, more in (
            ("Relu", {}),
            ("Clip", {"activation_params": [-1.0, 0.5]}),
            ("HardSigmoid", {"activation_params": [0.3, 0.4]}),
        )
    },
    "fused gemm": one_node(
        MS + "FusedGemm", [X[0], X[1], floats(3)], activation="LeakyRelu", activation_alpha=0.3, transB=1, beta=2.0
    ),
    "linear leaky relu": one_node(MS + "QLinearLeakyRelu", [*quantised(3, 8), scale(0.031), np.uint8(9)], alpha=0.3),
    **{f"linear softmax {opset}": linear_softmax(opset) for opset in (11, 13)},
    "linear where": one_node(
        MS + "QLinearWhere", [X[0] > 0, *quantised(3, 8), *quantised(8), scale(0.031), np.uint8(40)]
    ),
    "mean of nothing": one_node("ReduceMean", [floats(0, 3), [0]], fixed=[1]),
    "mean of large integers": one_node("ReduceMean", [np.int64([2**40, 2**40, -1])]),
    "resized bytes": one_node("Resize", [np.uint8([[0, 255, 0]]), None, np.float32([1, 2])], fixed=[2], mode="linear"),
    "quantised mask": one_node("QuantizeLinear", [np.float32([0, -np.inf] * 8), np.float32(np.inf), np.int8(0)]),
    "grouped attention with a cap": grouped_attention(3, 2, [4], softcap=1.5),
    "grouped attention, smooth": grouped_attention(3, 0, [2, 2], smooth_softmax=1),
    "grouped attention with sinks": grouped_attention(1, 6, [6, 6], [*[None] * 4, floats(4)], local_window_size=3),
    "quantised attention": one_node(
        MS + "QAttention",
        [
            codes(2, 3, 8),
            codes(8, 24),
            floats(24),
            scale(),
            abs(floats(24)) / 99,
            np.int32([3, 2]),
            np.uint8(30),
            codes(24),
        ],
        num_heads=2,
    ),
    "quantised embed norm": one_node(
        MS + "QEmbedLayerNormalization",
        [
            np.int32([[1, 2, 0]]),
            np.int32([[0, 1, 1]]),
            *(codes(n, 8) for n in (3, 4, 2)),
            codes(8),
            codes(8),
            np.int32([[1, 1, 0]]),
            *abs(floats(5)),
            *codes(5),
        ],
        2,
    ),
    "linear conv, channels last": one_node(
        MS + "QLinearConv",
        [*quantised(1, 5, 6, 2), *quantised(4, 2, 2, 3), scale(0.0713), np.uint8(99)],
        channels_last=1,
        pads=[1, 0, 0, 1],
    ),
    "linear pool, channels last": one_node(
        MS + "QLinearAveragePool",
        [*quantised(1, 4, 5, 2), scale(0.031), np.uint8(9)],
        kernel_shape=[3, 3],
        channels_last=1,
    ),
    "max pool, channels last": one_node(
        MS + "NhwcMaxPool", [codes(1, 4, 5, 2)], kernel_shape=[2, 3], pads=[1, 1, 0, 0]
    ),
    "fp4": four_bit_floats(0),
    "nf4": four_bit_floats(1),
    **{
        f"fused gemm with {name}": one_node(MS + "FusedGemm", [X[0], X[1].T], activation=name, **more)
        for name, more in (
            ("Elu", {"activation_alpha": 0.7}),
            ("Selu", {"activation_alpha": 0.7, "activation_gamma": 1.2}),
            ("ThresholdedRelu", {"activation_alpha": 0.7}),
            ("Softplus", {}),
            ("Softsign", {}),
        )
    },
    **{f"experts with {name}": mixture(name) for name in ("relu", "gelu", "silu", "identity")},
    "experts with swiglu": mixture("swiglu", normalize_routing_weights=1, **SWIGLU),
    "4-bit experts": quantised_mixture(5, 4),
    "4-bit experts in blocks, for one token": quantised_mixture(1, 4, 16, zeros=True),
    "8-bit experts in blocks": quantised_mixture(5, 8, 16, zeros=True),
    "causal conv": one_node(MS + "CausalConvWithState", [X, floats(3, 1, 4)], 2),
    "causal conv with a past": one_node(
        MS + "CausalConvWithState",
        [X[..., :1], floats(3, 1, 3), floats(3), floats(2, 3, 4)],
        2,
        activation="silu",
        dilation=2,
    ),
    "linear attention with few keys": linear_attention(2, 2, True, 4, 4),
    "linear attention with many queries": linear_attention(8, 4, True, 16, 1, scale=0.3),
    "linear attention without decay": linear_attention(4, 4, False, 0, 4, update_rule="delta"),
    "slice backward to no end": one_node("Slice", [X, [-2], [2**63 - 1], [2], [-2]]),
    "nothing quantised": one_node("DynamicQuantizeLinear", [floats(0, 3)], 3),
    "negative powers of known integers": one_node("Pow", [[1, -1, 2, 3], [-2, -3, -1, 2]], fixed=[0, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_onnxruntime(name):
    for found, expected in both(*CASES[name]):
        assert distance(found, expected) < 1e-5, (found, expected)


LARGE, ONES = np.float16([[[6e4, -6e4]]]), np.float16([1, 1])


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("Mean", [LARGE, LARGE], LARGE),
        ("Sum", [LARGE, LARGE, -LARGE], LARGE),
        ("Gemm", [LARGE[0], np.float16([[2, 0], [0, 2]]), -LARGE[0]], LARGE[0]),
        ("GlobalLpPool", [LARGE / 2], [[[3e4 * 2**0.5]]]),
        (MS + "SkipLayerNormalization", [LARGE, LARGE, ONES], [[[1, -1]]]),
        (MS + "SkipSimplifiedLayerNormalization", [LARGE, LARGE, ONES], [[[1, -1]]]),
    ],
)
def test_the_steps_of_an_operator_may_pass_the_range_of_f16(op, inputs, expected):
    model, feed = one_node(op, inputs)
    assert distance(InferenceSession(model, "reference").run(None, feed)[0], np.float16(expected)) < 1e-3


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("RNN", [*recurrent(1)[:4], np.int32([5, 6, 1])], **BOTH_WAYS), "length is out of range"),
        (one_node("Conv", [IMAGE, None]), r"Conv node 'out0' lacks input 1 \(weight\)"),
        (one_node("Add", [None, X]), "lacks input 0"),
        (one_node("MaxPool", [IMAGE]), "lacks its attribute kernel_shape"),
        (one_node(MS + "MultiHeadAttention", [X, X, X]), "lacks its attribute num_heads"),
        (one_node(MS + "MultiHeadAttention", [X, X, X], num_heads=0), "MultiHeadAttention node 'out0' cannot take"),
        (one_node("RNN", recurrent(1), hidden_size=3), "2 directions are not forward"),
        (one_node("RoiAlign", [IMAGE, np.float32([[0, 1, 4, 3.5]]), [1]]), "batch index is out of range"),
        (one_node(MS + "RotaryEmbedding", [X, [-1], floats(9, 2), floats(9, 2)]), "position is out of range"),
        (
            one_node(MS + "MultiHeadAttention", [X, floats(2, 5, 8), floats(2, 5, 8)], num_heads=2, unidirectional=1),
            "unequal numbers of queries",
        ),
    ],
)
def test_inputs_without_a_meaning_are_refused(case, message):
    with pytest.raises(OnnxError, match=message):
        InferenceSession(case[0], "reference").run(None, case[1])


def test_weights_in_mixed_groups_follow_the_definition():
    """onnxruntime's kernel does not, at this size."""
    x, packed, scales, groups = floats(2, 32), codes(3, 2, 8), floats(3, 2), np.arange(32, dtype=np.int32) % 2
    model, feed = one_node(MS + "MatMulNBits", [x, packed, scales, None, groups], K=32, N=3, block_size=16)
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(3, 32).astype(np.float32) - 8) * scales[:, groups]
    assert distance(InferenceSession(model, "reference").run(None, feed)[0], x @ weights.T) < 1e-5


def test_the_first_and_last_frequencies_of_a_real_signal_are_real():
    model, feed = one_node("STFT", [floats(1, 60, 1), np.int64(5), floats(20)], fixed=[1, 2])
    (spectrum,) = InferenceSession(model, "reference").run(None, feed)
    assert spectrum[..., 0].all() and not spectrum[:, :, [0, -1], 1].any()


GRAPHS = {
    "a loop that ends on its condition, with a branch": """(float[n] x) => (float[n] y, float[m] steps) {
        limit = Constant<value_float = 100.0>()
        go = Constant<value = bool {1}>()
        y, steps = Loop("", go, x)
            <body = turn(int64 i, bool c, float[n] v) => (bool again, float[n] next, float total) {
            total = ReduceSum<keepdims = 0>(v)
            again = Less(total, limit)
            next = If(again) <
                then_branch = doubled() => (float[n] a) { a = Add(v, x) },
                else_branch = kept() => (float[n] b) { b = Neg(v) }
            >
        }>
    }""",
    "a counted loop that breaks": """(float[n] x) => (float[n] y) <int64 turns = {10}, float limit = {20.0}> {
        y = Loop(turns, "", x) <body = turn(int64 i, bool c, float[n] v) => (bool again, float[n] next) {
            next = Add(v, v)
            total = ReduceSum<keepdims = 0>(next)
            again = Less(total, limit)
        }>
    }""",
    "shapes from values": """(float[n] x) => (float[a, b] y) {
        one = Constant<value_float = 1.5>()
        large = Greater(x, one)
        places = NonZero(large)
        chosen = Gather(x, places)
        top = ReduceMax<keepdims = 0>(x)
        counted = Range(one, top, one)
        axes = Constant<value_ints = [1]>()
        column = Unsqueeze(counted, axes)
        y = Mul(chosen, column)
    }""",
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_graph_with_the_host_between_its_programs(name, device):
    for x in ([1, 2, 3], [9, 0.5, 1, 4], [1]):
        for found, expected in both(parsed(GRAPHS[name]), {"x": np.float32(x)}, device):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_a_function_takes_attributes_and_defaults():
    functions = """<domain: "own", opset_import: ["": 18]>
    leaky <slope: float = 0.5> (a) => (b) {
        b = LeakyRelu<alpha: float = @slope>(a)
    }"""
    model = parsed(
        "(float[n] x) => (float[n] y) { t = own.leaky(x) y = own.leaky<slope = 0.25>(t) }", functions=functions
    )
    assert [found.tolist() for found, _ in both(model, {"x": np.float32([-8, 1])})] == [[-1, 1]]


PICTURE, GAMMA, BETA, PACKED = floats(2, 3, 5, 4), floats(4), floats(4), floats(2, 3, 2, 3, 4)


def standard(op, *inputs, **attributes):
    """As onnxruntime computes it."""
    return both(*one_node(op, inputs, opset=23, **attributes))[0][1]


def channels_last(op, x, *others, **attributes):
    return np.moveaxis(standard(op, np.moveaxis(x, 3, 1), *others, **attributes), 1, 3)


def normed(x):
    return channels_last("GroupNormalization", x, GAMMA, BETA, num_groups=2)


def attended(q):
    k, v = (PACKED[:, :, :, part].reshape(2, 3, 8) for part in (1, 2))
    return standard("Attention", q.reshape(2, 3, 8), k, v, q_num_heads=2, kv_num_heads=2)


FOR_GPUS = {
    "conv": (
        one_node(MS + "NhwcConv", [PICTURE, PICTURE[:, :2, :3, :2]], group=2, pads=[1, 0, 0, 1]),
        lambda x, w: channels_last("Conv", x, np.moveaxis(w, 3, 1), group=2, pads=[1, 0, 0, 1]),
    ),
    "group norm": (
        one_node(MS + "GroupNorm", [PICTURE, GAMMA, BETA], groups=2, activation=1),
        lambda x, *_: normed(x) / (1 + np.exp(-normed(x))),
    ),
    "skip group norm": (
        one_node(MS + "SkipGroupNorm", [PICTURE, GAMMA, BETA, floats(2, 4), floats(4)], groups=2, activation=0),
        lambda x, gamma, beta, skip, bias: normed(x + skip[:, None, None] + bias),
    ),
    "gated gelu": (
        one_node(MS + "BiasSplitGelu", [X, floats(8)]),
        lambda x, bias: (x + bias)[..., :4] * standard("Gelu", (x + bias)[..., 4:]),
    ),
    "bias add": (one_node(MS + "BiasAdd", [X, floats(8), X * X]), lambda x, bias, skip: x + bias + skip),
    "packed q, k and v": (
        one_node(MS + "MultiHeadAttention", [PACKED], num_heads=2),
        lambda x: attended(x[:, :, :, 0]),
    ),
    "packed k and v": (
        one_node(MS + "MultiHeadAttention", [X, PACKED[:, :, :, 1:]], num_heads=2),
        lambda q, _: attended(q),
    ),
}


@pytest.mark.parametrize("name", FOR_GPUS)
def test_an_operator_that_onnxruntime_has_only_for_gpus_agrees_with_standard_ones(name):
    (model, feed), expected = FOR_GPUS[name]
    assert distance(InferenceSession(model, "reference").run(None, feed)[0], expected(*feed.values())) < 1e-5

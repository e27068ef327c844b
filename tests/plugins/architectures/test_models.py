"""Architectures read their files as they should. tests/peers compares their logits with transformers'."""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.registry import registry
from crosstie.plugins.architectures import Architecture, llama
from crosstie.plugins.architectures.tiny import ARCHITECTURES, WEIGHT_TYPES, write_gguf, write_tiny
from crosstie.plugins.files import ModelFileError, open_model
from crosstie.plugins.generation import load
from tests.plugins.generation.models import contents, random_ids, small
from tests.support.devices import on_devices

IDS = random_ids(21)
TOLERANCE = 0.04
"""Of the error's root mean square against the logits'. Eight-bit activations cost about 0.015."""


def logits_of(path, device="reference", decode=0):
    return load(path, device, strict=True, ctx=64).logits(IDS, decode)


def error_of(found, expected):
    """For the median token, since rounding can change one token's choice of experts."""
    return np.median(np.sqrt(((found - expected) ** 2).mean(-1) / (expected**2).mean(-1)))


def edited(path, settings=(), tensors=(), architecture=None):
    """A copy of a file with other settings and tensors. None removes one."""
    was, *old = contents(path)
    parts = [old[0] | dict(settings), old[1] | dict(tensors)]
    parts = [{name: value for name, value in part.items() if value is not None} for part in parts]
    return write_gguf(path.with_name("edited.gguf"), architecture or was, *parts, "F32")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_chunks_and_single_tokens_give_the_logits_of_one_pass(tmp_path, architecture):
    path = small(tmp_path, architecture)
    np.testing.assert_allclose(load(path, "reference", chunk=8).logits(IDS, decode=4), logits_of(path), atol=2e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tensor_of_a_file_is_used(tmp_path, architecture):
    path = small(tmp_path, architecture, heads=2)
    plan = load(path, "reference", draft=2).plan(draft=2)
    used = {view.storage.name for split in plan.splits for node in split.nodes for view in node.inputs}
    assert set(open_model(path).tensors) <= used


@pytest.mark.slow
@on_devices("cpu", "cuda")
@pytest.mark.parametrize(("architecture", "weight_type"), [("qwen2", "F16"), ("qwen3next", "Q4_K"), ("step35", "Q8_0")])
def test_a_device_gives_the_logits_of_the_reference(tmp_path, device, architecture, weight_type):
    path = write_tiny(tmp_path / "model.gguf", architecture, weight_type)
    found, expected = logits_of(path, device, decode=5), logits_of(path)
    assert max(error_of(found[:-5], expected[:-5]), error_of(found[-5:], expected[-5:])) < TOLERANCE


@pytest.mark.parametrize("name", ["blk.1.attn_norm", "blk.1.ffn_norm", "output_norm"])
def test_a_dropped_norm_weight_is_outside_the_tolerance(tmp_path, name):
    path = write_tiny(tmp_path / "model.gguf", "qwen2", "F32")
    dropped = edited(path, tensors={f"{name}.weight": np.ones(256, np.float32)})
    assert error_of(logits_of(dropped), logits_of(path)) > 2 * TOLERANCE


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_tiny_weights_are_centred_and_keep_their_spread(tmp_path, weight_type):
    weights = open_model(write_tiny(tmp_path / "a.gguf", "llama", weight_type, layers=1)).tensors["output.weight"]
    values = np.asarray(ct.jit(lambda: ct.dequantize(weights), "reference")())
    assert weights.dtype.name.upper() == weight_type
    assert values.std() == pytest.approx(1 / 16, rel=0.2) and abs(values.mean()) < 0.01


@pytest.mark.parametrize(
    ("architecture", "fused", "parts", "axis"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
        ("qwen3moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
    ],
)
def test_fused_matrices_give_the_same_logits(tmp_path, architecture, fused, parts, axis):
    path, names = small(tmp_path, architecture), [f"blk.0.{part}.weight" for part in parts]
    joined = np.concatenate([contents(path)[2][name] for name in names], axis)
    other = edited(path, tensors={f"blk.0.{fused}.weight": joined} | dict.fromkeys(names))
    np.testing.assert_allclose(logits_of(other), logits_of(path), atol=1e-5)


def test_linear_scaling_equals_dividing_every_frequency(tmp_path):
    path = small(tmp_path)
    scaled = logits_of(edited(path, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}))
    divided = logits_of(edited(path, tensors={"rope_freqs.weight": np.full(8, 4, np.float32)}))
    np.testing.assert_allclose(scaled, divided, atol=1e-5)
    assert error_of(scaled, logits_of(path)) > TOLERANCE
    np.testing.assert_array_equal(logits_of(edited(path, {"rope.scale_linear": 4.0, "logit_scale": 1.0})), scaled)


def test_qwen3_nexts_older_single_projection_gives_the_same_logits(tmp_path):
    path, names = small(tmp_path, "qwen3next"), ["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"]
    qkv, z = map(contents(path)[2].get, names)
    joined = np.concatenate([part.reshape(2, -1, 32) for part in (*np.split(qkv, [32, 64]), z)], axis=1)
    older = edited(path, tensors={"blk.0.ssm_in.weight": joined.reshape(-1, 32)} | dict.fromkeys(names))
    np.testing.assert_allclose(logits_of(older), logits_of(path), atol=1e-4)


@pytest.mark.parametrize("name", ["blk.0.ffn_down.weight", "output.weight", "token_embd.weight"])
def test_weights_that_give_nan_logits_are_an_error(tmp_path, name):
    path = small(tmp_path)
    weights, first = contents(path)[2][name], load(path, "reference").generate([1, 2], 1).ids[0]
    weights[first if name == "token_embd.weight" else 5] = np.nan
    with pytest.raises(ct.Error, match="logits are NaN"), np.errstate(all="ignore"):
        load(edited(path, tensors={name: weights}), "reference").generate([1, 2], 3)


@pytest.mark.parametrize(
    ("architecture", "settings", "tensors", "message"),
    [
        ("llama", {"block_count": 3}, {}, "lacks the tensor blk.2"),
        ("llama", {"block_count": 2**30}, {}, "block_count must be from 1 to 4,096"),
        ("llama", {"nextn_predict_layers": 2}, {}, "nextn_predict_layers must be from 0 to 1"),
        ("llama", {"embedding_length": 64}, {}, r"token_embd.weight has the shape \[288, 32\]"),
        ("llama", {"attention.head_count": 0}, {}, "head_count must be positive"),
        ("llama", {"attention.head_count_kv": 3}, {}, "must divide the 4 heads"),
        ("llama", {"attention.key_length": 2**30, "attention.value_length": None}, {}, "key_length must be from 2"),
        ("llama", {"attention.layer_norm_rms_epsilon": -1.0}, {}, "epsilon cannot be"),
        ("llama", {"rope.dimension_count": 7}, {}, "must be even"),
        ("llama", {"rope.freq_base": 0.0}, {}, "must be above 1"),
        ("llama", {"rope.scaling.type": "longrope"}, {}, "must be none, linear or yarn"),
        ("llama", {}, {"rope_freqs.weight": np.ones(3, np.float32)}, r"rope_freqs.weight has the shape \[3\]"),
        ("llama", {}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "rope_freqs.weight must hold positive"),
        ("llama", {}, {"blk.0.ffn_down.scale": np.ones(1, np.float32)}, "has the tensor blk.0.ffn_down.scale"),
        ("llama", {"block_count": 1}, {}, "has the tensor blk.1"),
        ("llama", {"attention.causal": False}, {}, "attention.causal is False, which crosstie does not apply"),
        ("llama", {"never_seen": 2}, {}, "never_seen is 2"),
        ("qwen3", {}, {"blk.0.attn_q_norm.weight": None}, "lacks the tensor blk.0.attn_q_norm"),
        ("qwen3moe", {"expert_used_count": 5}, {}, "expert_used_count must be from 1 to 4"),
        ("qwen35", {"ssm.time_step_rank": 3}, {}, "must be a multiple of 2"),
        ("step35", {"attention.head_count": [4]}, {}, "must hold 2 values"),
    ],
)
def test_a_damaged_model_is_refused_by_name(tmp_path, architecture, settings, tensors, message):
    with pytest.raises(ModelFileError, match=f"edited.gguf.*{message}"):
        load(edited(small(tmp_path, architecture), settings, tensors), "reference")


def test_a_package_can_add_an_architecture(tmp_path):
    def build(file):
        model = llama.build(file)
        return replace(model, output=lambda h: -model.output(h))

    class Plugin:
        @ct.hookimpl
        def crosstie_architectures(self):
            return [Architecture("contrary", build)]

    path, plugin = small(tmp_path, "qwen2"), Plugin()
    contrary = edited(path, architecture="contrary")
    with pytest.raises(ModelFileError, match="is 'contrary', but crosstie knows only .*llama, phi3, qwen2"):
        load(contrary, "reference")
    registry().register(plugin)
    try:
        np.testing.assert_array_equal(logits_of(contrary), -logits_of(path))
    finally:
        registry().unregister(plugin)

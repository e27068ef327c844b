import json

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import crosstie as ct
from crosstie.core.graph.dtypes import Q4_0, Q8_0, from_stored
from crosstie.plugins.architectures import build_model
from crosstie.plugins.files import ModelFileError, open_model
from tests.support.checkpoints import CONFIGS, checkpoint, write_folder, write_safetensors
from tests.support.text_models import write_chat_model, write_gguf


def stored(tensor):
    return tensor.view.storage.constant.load()


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", "llama")


@pytest.mark.parametrize(("kind", "dtype"), [("F32", ct.f32), ("F16", ct.f16), ("BF16", ct.bf16)])
def test_matrices_keep_their_type_and_vectors_become_f32(folder, kind, dtype):
    tensors = checkpoint("llama")
    write_safetensors(folder / "model.safetensors", tensors, kind)
    file = open_model(folder)
    matrix = file.tensors["blk.1.ffn_up.weight"]
    assert (matrix.dtype, file.tensors["output_norm.weight"].dtype) == (dtype, ct.f32)
    np.testing.assert_allclose(from_stored(stored(matrix), dtype), tensors["model.layers.1.mlp.up_proj.weight"], 2**-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unknown architecture 'gpt2'"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be from 1 to"),
        ({"num_attention_heads": 8, "head_dim": 16}, "attn_q.weight has the shape"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "is that of awq"),
        ({"quantization": {"bits": 4}}, "is that of MLX"),
        ({"is_causal": False}, "is_causal is False"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"layer_types": ["chunked_attention"] * 2}, "holds chunked_attention"),
        ({"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is a rope setting"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "not 'dynamic'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_explained(folder, changes, message):
    with pytest.raises(ModelFileError, match=message):
        open_model(configure(folder, **changes))


odd_values = st.sampled_from(
    [None, 0, -1, 1, 3, 2**31 - 1, 10**30, 0.5, -1e300, "x", True, [], [0], ["x"], {}, {"a": 1}]
)


@pytest.mark.parametrize("case", ["llama", "qwen3moe", "qwen35moe", "qwen3next", "step35", "gemma4", "gpt-oss", "phi3"])
def test_any_odd_setting_gives_a_model_or_a_clear_error(tmp_path, case):
    write_folder(tmp_path, case)
    usual = CONFIGS[case] | CONFIGS[case].get("text_config", {}) | {"text_config": None}

    @given(key=st.sampled_from(sorted(usual)), value=odd_values)
    @settings(max_examples=40)
    def check(key, value):
        (tmp_path / "config.json").write_text(json.dumps(usual | {key: value}))
        try:
            assert build_model(open_model(tmp_path)).blocks
        except ModelFileError as error:
            assert str(tmp_path) in str(error)

    check()


def test_files_saved_with_a_bom_and_crlf_read_the_same(tmp_path):
    folder = write_chat_model(tmp_path)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}\n{{ m.content }}\n!{% endfor %}\n")
    messages, clean = [{"role": "user", "content": "hello"}], open_model(folder)
    ids = clean.tokenizer.encode_chat(messages)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(
            b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n" * (path.suffix == ".json")
        )
    file = open_model(folder)
    assert dict(file.metadata) == dict(clean.metadata)
    assert file.tokenizer.encode_chat(messages) == ids


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model-00002-of-00002.safetensors", None, r"00002\.safetensors is missing"),
        ("model-00002-of-00002.safetensors", slice(-1), r"00002\.safetensors is truncated"),
        ("model-00001-of-00002.safetensors", slice(40), r"00002\.safetensors is truncated"),
        ("model-00001-of-00002.safetensors", b"\xff" * 64, r"00002\.safetensors is truncated or damaged"),
        ("model-00001-of-00002.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors.index.json", None, "has no model.safetensors.index.json"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../other"}}', "in the same folder"),
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", "{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, contents, message):
    path = folder / name
    if contents is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[contents] if isinstance(contents, slice) else contents)
    with pytest.raises(ModelFileError, match=message):
        open_model(folder)


def test_a_tensor_is_never_dropped_or_made_up(tmp_path):
    tensors = checkpoint("qwen3moe")
    extra = tensors | {"model.layers.0.adapter.weight": np.ones(4, np.float32)}
    with pytest.raises(ModelFileError, match="adapter.weight, which no qwen3moe model has"):
        open_model(write_folder(tmp_path, "qwen3moe", tensors=extra))
    for name, message in (
        ("lm_head.weight", "does not tie"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", "4 experts"),
    ):
        with pytest.raises(ModelFileError, match=message):
            open_model(
                write_folder(tmp_path, "qwen3moe", tensors={key: tensors[key] for key in tensors if key != name})
            )


@pytest.mark.parametrize("dtype", [Q8_0, Q4_0])
def test_quantising_on_load_gives_the_gguf_packages_blocks(tmp_path, dtype):
    folder = write_folder(tmp_path, "qwen35moe")
    exact, file = open_model(folder).tensors, open_model(folder, dtype.name.lower())
    types = {"blk.0.ssm_out.weight": dtype, "blk.1.ffn_up_exps.weight": dtype, "output.weight": Q8_0}
    for name, expected in types.items():
        blocks = gguf.quantize(from_stored(stored(exact[name]), ct.bf16), gguf.GGMLQuantizationType[expected.name])
        assert file.tensors[name].dtype is expected
        np.testing.assert_array_equal(stored(file.tensors[name]), blocks)
    assert {file.tensors[f"blk.0.{name}.weight"].dtype for name in ("ffn_gate_inp", "ssm_conv1d")} == {ct.f32}


def test_quantised_weights_follow_their_file_and_survive_a_damaged_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path / "cache"))

    def blocks():
        return stored(open_model(tmp_path / "model.gguf", "Q8_0").tensors["w"]).tobytes()

    write_gguf(tmp_path / "model.gguf", {}, {"w": np.ones((2, 32), np.float16)})
    first = blocks()
    (entry,) = (tmp_path / "cache" / "weights").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"\0")
    assert blocks() == first
    write_gguf(tmp_path / "model.gguf", {}, {"w": np.full((3, 32), 2, np.float16)})
    assert blocks() not in (first, b"")


def test_what_cannot_be_quantised_is_refused(tmp_path, folder):
    with pytest.raises(ModelFileError, match="use Q8_0 or Q4_0"):
        open_model(folder, "Q4_K")
    tensors = {"w": (np.zeros((1, 34), np.uint8), gguf.GGMLQuantizationType.Q8_0)}
    with pytest.raises(ModelFileError, match="already quantised"):
        open_model(write_gguf(tmp_path / "model.gguf", {}, tensors), "Q4_0")


def test_gpt_oss_experts_in_mxfp4_keep_their_values(tmp_path):
    rng, levels = np.random.default_rng(0), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes, scales = rng.integers(0, 16, (4, 6, 2, 32), np.uint8), rng.integers(120, 130, (4, 6, 2), np.uint8)
    values = np.concatenate([levels, -levels])[codes] * 2.0 ** (scales[..., None] - 127.0)
    parts = {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales}
    tensors = {f"model.layers.0.mlp.experts.gate_up_proj_{name}": part for name, part in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    changes = {"quantization_config": {"quant_method": "mxfp4"}, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gpt-oss"] | changes))
    for first, name in enumerate(["gate", "up"]):
        blocks = stored(open_model(tmp_path).tensors[f"blk.0.ffn_{name}_exps.weight"])
        found = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
        np.testing.assert_array_equal(found, values.reshape(4, 6, 64)[:, first::2])

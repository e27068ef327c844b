"""Tiny seeded Hugging Face folders of every architecture, laid out as on the hub.

It needs only numpy, so that an environment with transformers can import it without crosstie.
"""

import json
import zlib
from pathlib import Path

import numpy as np

WIDTH = 64
VOCABULARY = 320
TOKENS = [(index * 7919 + 13) % VOCABULARY for index in range(24)]

_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_HYBRID = _BASE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_HYBRID_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 64}
_QWEN35 = _HYBRID | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_STEP_LAYERS = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"] + [
    "sliding_attention"
] * 3
_STEP = {key: value for key, value in _BASE.items() if key != "num_key_value_heads"} | {
    "model_type": "step3p5",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 3,
    "num_attention_groups": 2,
    "head_dim": 32,
    "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2, "head_dim": 32},
    "layer_types": _STEP_LAYERS,
    "sliding_window": 5,
    "rope_theta": [500.0 if kind == "full_attention" else 100.0 for kind in _STEP_LAYERS],
    "partial_rotary_factors": [0.5 if kind == "full_attention" else 1.0 for kind in _STEP_LAYERS],
    "rope_scaling": _LLAMA3,
    "moe_layers_enum": "1,2,3",
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_intermediate_size": 32,
    "share_expert_dim": 64,
    "moe_router_scaling_factor": 3.0,
    "moe_router_activation": "sigmoid",
    "norm_expert_weight": True,
    "swiglu_limits": [0.0, 0.0, 0.7, 0.5, 0.0, 0.0, 0.0],
    "swiglu_limits_shared": [0.0, 0.0, 0.0, 0.8, 0.0, 0.0, 0.0],
}


_PHI3 = _BASE | {
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 16,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.5, 2, 3], "long_factor": [1.5, 2, 3, 5, 8, 9]},
    "sliding_window": 9,
    "pad_token_id": 0,
}
_GEMMA = _BASE | {"head_dim": 32, "sliding_window": 5, "tie_word_embeddings": True, "final_logit_softcapping": 3.0}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 32,
    "rope_theta": 1000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = _GEMMA | {
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
    },
}
_GEMMA4_SHARING = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4_EXPERTS = _GEMMA4 | {"enable_moe_block": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GPT_OSS = _BASE | {
    "head_dim": 32,
    "sliding_window": 5,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_theta": 1000.0,
    "rope_scaling": _YARN | {"truncate": False, "beta_fast": 4.0},
}


def _config(model_type, model_class, settings):
    return {"model_type": model_type, "architectures": [model_class], **settings}


CONFIGS = {
    "llama": _config("llama", "LlamaForCausalLM", _BASE | {"rope_theta": 500.0, "rope_scaling": _LLAMA3}),
    "qwen2": _config("qwen2", "Qwen2ForCausalLM", _BASE | {"rope_theta": 1000.0, "tie_word_embeddings": True}),
    "qwen3": _config("qwen3", "Qwen3ForCausalLM", _BASE | {"rope_theta": 1000.0, "head_dim": 32}),
    "qwen3-yarn": _config(
        "qwen3", "Qwen3ForCausalLM", _BASE | {"rope_theta": 1000.0, "head_dim": 32, "rope_scaling": _YARN}
    ),
    "qwen3moe": _config("qwen3_moe", "Qwen3MoeForCausalLM", _BASE | _EXPERTS | {"rope_theta": 1000.0, "head_dim": 32}),
    "qwen35": _config(
        "qwen3_5", "Qwen3_5ForConditionalGeneration", {"text_config": _QWEN35 | {"model_type": "qwen3_5_text"}}
    ),
    "qwen35moe": _config("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _QWEN35 | _HYBRID_EXPERTS),
    "qwen3next": _config(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        _HYBRID | _HYBRID_EXPERTS | {"rope_theta": 1000.0, "partial_rotary_factor": 0.25},
    ),
    "step35": _config("step3p7", "Step3p7ForConditionalGeneration", {"text_config": _STEP}),
    "phi3": _config("phi3", "Phi3ForCausalLM", _PHI3),
    "gemma3": _config("gemma3_text", "Gemma3ForCausalLM", _GEMMA3),
    "gemma4": _config("gemma4_text", "Gemma4ForCausalLM", _GEMMA4_SHARING),
    "gemma4-experts": _config("gemma4_text", "Gemma4ForCausalLM", _GEMMA4_EXPERTS),
    "gpt-oss": _config("gpt_oss", "GptOssForCausalLM", _GPT_OSS),
}
# A case, and changes to its config that GGUF cannot always express.
VARIANTS = {
    "yarn-attention-factor": ("qwen3", {"rope_scaling": _YARN | {"attention_factor": 1.0}}),
    "yarn-betas": ("qwen3", {"rope_scaling": _YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}}),
    "yarn-mscale": ("qwen3", {"rope_scaling": _YARN | {"mscale": 0.5, "mscale_all_dim": 2.0}}),
    "yarn-outer-context": ("qwen3", {"rope_scaling": _YARN | {"factor": None}, "original_max_position_embeddings": 16}),
    "yarn-added-by-hand": ("qwen3", {"rope_parameters": {"rope_type": "default"}, "rope_scaling": _YARN}),
    "mistral-window": ("llama", {"model_type": "mistral", "sliding_window": 5}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "phi3-short": ("phi3", {"original_max_position_embeddings": 64, "sliding_window": None}),
    "gemma3-scale": ("gemma3", {"query_pre_attn_scalar": 12, "sliding_window_pattern": 2}),
    "gpt-oss-limit": ("gpt-oss", {"swiglu_limit": 0.5}),
}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _feed_forward(size, *lead):
    inward = (*lead, size, WIDTH)
    return {"gate_proj.weight": inward, "up_proj.weight": inward, "down_proj.weight": (*lead, WIDTH, size)}


def _attention(case, config, kind):
    sliding = kind == "sliding_attention"
    heads = (config["attention_other_setting"] if sliding else config)["num_attention_heads"]
    size = config.get("head_dim", WIDTH // heads)
    rows = {"q": heads * size * (2 if "linear_key_head_dim" in config else 1), "k": 2 * size, "v": 2 * size}
    shapes = {f"{part}_proj.weight": (count, WIDTH) for part, count in rows.items()}
    shapes["o_proj.weight"] = (WIDTH, heads * size)
    if case == "qwen2":
        shapes |= {f"{part}_proj.bias": (count,) for part, count in rows.items()}
    elif case != "llama":
        shapes |= {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    return _under("self_attn", shapes | ({"g_proj.weight": (heads, WIDTH)} if case == "step35" else {}))


def _delta_net(case, config):
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    rows = {"qkv": mixed, "z": heads * size, "a": heads, "b": heads}
    if case == "qwen3next":
        rows = {"qkvz": mixed + heads * size, "ba": 2 * heads}
    shapes = {f"in_proj_{part}.weight": (count, WIDTH) for part, count in rows.items()}
    shapes |= {"conv1d.weight": (mixed, 1, 4), "A_log": (heads,), "dt_bias": (heads,), "norm.weight": (size,)}
    return _under("linear_attn", shapes | {"out_proj.weight": (WIDTH, heads * size)})


def _experts(case, config):
    count, size = config.get("num_experts", config.get("moe_num_experts")), config["moe_intermediate_size"]
    if case == "step35":
        routed = _feed_forward(size, count) | {"gate.weight": (count, WIDTH), "router_bias": (count,)}
        return _under("moe", routed) | _under("share_expert", _feed_forward(config["share_expert_dim"]))
    shapes = {"gate.weight": (count, WIDTH)}
    if case == "qwen35moe":
        shapes |= {"experts.gate_up_proj": (count, 2 * size, WIDTH), "experts.down_proj": (count, WIDTH, size)}
    else:
        for expert in range(count):
            shapes |= _under(f"experts.{expert}", _feed_forward(size))
    if "shared_expert_intermediate_size" in config:
        shapes |= _under("shared_expert", _feed_forward(config["shared_expert_intermediate_size"]))
        shapes["shared_expert_gate.weight"] = (1, WIDTH)
    return _under("mlp", shapes)


def _norms(*names):
    return {f"{name}.weight": (WIDTH,) for name in names}


def _phi3_layer(config):
    inner = config["intermediate_size"]
    return _norms("input_layernorm", "post_attention_layernorm") | {
        "self_attn.qkv_proj.weight": (2 * WIDTH, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, WIDTH),
        "mlp.gate_up_proj.weight": (2 * inner, WIDTH),
        "mlp.down_proj.weight": (WIDTH, inner),
    }


def _gpt_oss_layer(config):
    count, inner = config["num_local_experts"], config["intermediate_size"]
    attention = _attention("qwen2", config, None) | {"self_attn.o_proj.bias": (WIDTH,), "self_attn.sinks": (4,)}
    experts = {"gate_up_proj": (count, WIDTH, 2 * inner), "gate_up_proj_bias": (count, 2 * inner)}
    experts |= {"down_proj": (count, inner, WIDTH), "down_proj_bias": (count, WIDTH)}
    router = {"mlp.router.weight": (count, WIDTH), "mlp.router.bias": (count,)}
    return _norms("input_layernorm", "post_attention_layernorm") | attention | router | _under("mlp.experts", experts)


def _gemma_layer(case, config, kind):
    size = config.get("global_head_dim", config["head_dim"]) if kind == "full_attention" else config["head_dim"]
    shapes = _attention(case, config | {"head_dim": size}, None)
    shapes |= _under("mlp", _feed_forward(config["intermediate_size"]))
    shapes |= _norms("input_layernorm", "post_attention_layernorm")
    shapes |= _norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
    if case != "gemma3":
        shapes["layer_scalar"] = (1,)
    if extra := config.get("hidden_size_per_layer_input"):
        shapes |= {"per_layer_input_gate.weight": (extra, WIDTH), "per_layer_projection.weight": (WIDTH, extra)}
        shapes |= _norms("post_per_layer_input_norm")
    if config.get("attention_k_eq_v") and kind == "full_attention":
        del shapes["self_attn.v_proj.weight"]
        shapes["self_attn.k_proj.weight"] = (size, WIDTH)
    if count := config.get("num_experts"):
        inner = config["moe_intermediate_size"]
        shapes |= {"experts.gate_up_proj": (count, 2 * inner, WIDTH), "experts.down_proj": (count, WIDTH, inner)}
        shapes |= _under("router", {"proj.weight": (count, WIDTH), "scale": (WIDTH,), "per_expert_scale": (count,)})
        shapes |= _norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    return shapes


def _layer(case, config, kind, dense=False):
    if case.startswith("gemma"):
        return _gemma_layer(case, config, kind)
    if case in ("phi3", "gpt-oss"):
        return _phi3_layer(config) if case == "phi3" else _gpt_oss_layer(config)
    dense = dense or "moe_intermediate_size" not in config
    return {
        **dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (WIDTH,)),
        **(_delta_net(case, config) if kind == "linear_attention" else _attention(case, config, kind)),
        **(_under("mlp", _feed_forward(config["intermediate_size"])) if dense else _experts(case, config)),
    }


def _shapes(case):
    config = CONFIGS[case].get("text_config", CONFIGS[case])
    layers = config["num_hidden_layers"]
    trunk = {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}
    if extra := config.get("hidden_size_per_layer_input"):
        trunk["embed_tokens_per_layer.weight"] = (VOCABULARY, layers * extra)
        trunk["per_layer_model_projection.weight"] = (layers * extra, WIDTH)
        trunk["per_layer_projection_norm.weight"] = (extra,)
    for index, kind in enumerate(config.get("layer_types", ["full_attention"] * layers)):
        layer = _layer(case, config, kind, dense=case == "step35" and not 0 < index < layers)
        if index >= layers:
            layer |= dict.fromkeys(("enorm.weight", "hnorm.weight", "transformer.shared_head.norm.weight"), (WIDTH,))
            layer |= {"eh_proj.weight": (WIDTH, 2 * WIDTH)}
            layer |= {"transformer.shared_head.output.weight": (VOCABULARY, WIDTH)}
        trunk |= _under(f"layers.{index}", layer)
    shapes = _under("model.language_model" if case == "qwen35" else "model", trunk)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    if "linear_key_head_dim" in config:
        head = dict.fromkeys(("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight", "norm.weight"), (WIDTH,))
        head |= {"fc.weight": (WIDTH, 2 * WIDTH)} | _under("layers.0", _layer(case, config, "full_attention"))
        shapes |= _under("mtp", head)
    return shapes


def _values(case, name, shape):
    # RandomState's stream is the one that numpy never changes.
    noise = np.random.RandomState(zlib.crc32(f"{case} {name}".encode())).bytes(int(np.prod(shape)))
    uniform = np.frombuffer(noise, np.int8).reshape(shape) / np.float32(128)
    if len(shape) > 1:
        return uniform * np.float32(np.sqrt(3 / shape[-1]))
    counted_from_one = case in ("qwen35", "qwen35moe", "qwen3next", "step35", "gemma3") and "linear_attn" not in name
    if name.endswith(("scalar", "scale")):
        return uniform / 2 + 1
    if case.startswith("gemma4") and "q_norm" in name:
        # Its scores are not scaled, and large ones would magnify the rounding of keys to f16.
        return uniform / 8 + np.float32(0.25)
    return uniform / 2 + np.float32("norm" in name and not counted_from_one)


def write_safetensors(path, tensors, kind="F32"):
    """BF16 is made by cutting off the low bits."""
    header, parts, end = {"__metadata__": {"format": "pt"}}, [], 0
    for name, values in tensors.items():
        stored = (
            (values.view(np.uint32) >> 16).astype("<u2") if kind == "BF16" else values.astype(f"<f{int(kind[1:]) // 8}")
        )
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [end, end + stored.nbytes]}
        parts.append(stored.tobytes())
        end += stored.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *parts]))


def checkpoint(case):
    return {name: _values(case, name, shape) for name, shape in _shapes(case).items()}


def write_folder(folder, case, shards=2, tensors=None, changes=()):
    """A config.json and BF16 weights, with no tokenizer."""
    folder, tensors = Path(folder), tensors or checkpoint(case)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[case] | dict(changes)))
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    places = {name: files[index % shards] if shards > 1 else "model.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if places[name] == file}, "BF16")
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def fingerprint(values):
    """A number that changes when values do, or when they change places."""
    flat = np.asarray(values, np.float32).reshape(-1)[:: 1 + values.size // 2**16].astype(np.float64)
    return float(flat @ np.random.RandomState(0).uniform(-1, 1, flat.size) / np.sqrt(flat.size))

"""Translates a config.json into GGUF's keys."""

from pathlib import Path
from typing import Any

from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.folders.rope import rope_keys, rope_settings
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.text_files import read_object

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
_ARCHITECTURES = {
    **{"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"},
    **{"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"},
    **{"step3p5": "step35", "step3p7": "step35"},
}
_SYNONYMS = {
    "num_key_value_heads": ("num_attention_groups",),
    "num_experts": ("moe_num_experts", "n_routed_experts", "num_local_experts"),
    "num_experts_per_tok": ("moe_top_k",),
    "shared_expert_intermediate_size": ("share_expert_dim", "share_expert_dims"),
    "norm_topk_prob": ("norm_expert_weight",),
}
_MAX_HEAD_SIZE = 2**12


def read_config(path: Path) -> tuple[str, Metadata]:
    """The GGUF architecture, and the settings of the text model, each under one name."""
    outer = read_object(path)
    kind = Metadata(str(path), outer).text("model_type").removesuffix("_text")
    if kind not in _ARCHITECTURES:
        raise ModelFileError(
            f"{path} has the unknown architecture {kind!r}; model folders may be of {', '.join(_ARCHITECTURES)}"
        )
    inner = outer.get("text_config")
    values = outer | inner if isinstance(inner, dict) else outer
    for name, others in _SYNONYMS.items():
        values[name] = next((values[each] for each in (name, *others) if values.get(each) is not None), None)
    config = Metadata(str(path), values)
    if "quantization_config" in config:
        raise config.error("quantization_config", "cannot be honoured; use the unquantised model, or a GGUF file")
    if config.text("hidden_act", "silu") not in ("silu", "swish") and _ARCHITECTURES[kind] != "step35":
        raise config.error("hidden_act", f"must be silu, not {config['hidden_act']!r}")
    return _ARCHITECTURES[kind], config


def translate(config: Metadata, architecture: str, layers: int, mtp_blocks: int) -> dict[str, Any]:
    width, heads = config.integer("hidden_size", minimum=1), config.integer("num_attention_heads", minimum=1)
    head_size = config.integer("head_dim", min(width // heads, _MAX_HEAD_SIZE), minimum=2, maximum=_MAX_HEAD_SIZE)
    rotated_share = 0.25 if architecture in HYBRIDS else 1.0
    keys: dict[str, Any] = {
        "block_count": layers + mtp_blocks,
        "nextn_predict_layers": mtp_blocks or None,
        "vocab_size": config.integer("vocab_size", minimum=1),
        "context_length": config.integer("max_position_embeddings", 2048, minimum=1),
        "embedding_length": width,
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads, minimum=1),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-5 if architecture == "step35" else 1e-6),
        **rope_keys(rope_settings(config), head_size, rotated_share),
    }
    if architecture in ("qwen3moe", "qwen35moe", "qwen3next", "step35"):
        keys |= _expert_keys(config, architecture)
    if architecture in HYBRIDS:
        keys |= _delta_net_keys(config, layers, mtp_blocks)
    if architecture == "step35":
        keys |= _step_keys(config, head_size, layers + mtp_blocks)
    elif "sliding_window" in config and config.flag("use_sliding_window", config["model_type"] == "mistral"):
        # Within the window, a sliding layer is a full one.
        keys["context_length"] = min(keys["context_length"], config.integer("sliding_window", minimum=1))
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def _expert_keys(config: Metadata, architecture: str) -> dict[str, Any]:
    return {
        "expert_count": config.integer("num_experts", minimum=1),
        "expert_used_count": config.integer("num_experts_per_tok", minimum=1),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", minimum=1),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", architecture != "qwen3moe"),
    }


def _delta_net_keys(config: Metadata, layers: int, mtp_blocks: int) -> dict[str, Any]:
    value_heads = config.integer("linear_num_value_heads", minimum=1)
    keys: dict[str, Any] = {
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim", minimum=1),
        "ssm.state_size": config.integer("linear_key_head_dim", minimum=1),
        "ssm.group_count": config.integer("linear_num_key_heads", minimum=1),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * config.integer("linear_value_head_dim", minimum=1),
        "full_attention_interval": config.integer("full_attention_interval", 4, minimum=1),
    }
    if "layer_types" in config:
        recurrent = tuple(kind == "linear_attention" for kind in config.texts("layer_types")[:layers])
        keys["attention.recurrent_layers"] = recurrent + (False,) * mtp_blocks
    return keys


def _step_keys(config: Metadata, head_size: int, blocks: int) -> dict[str, Any]:
    if config.number("query_pre_attn_scalar", head_size) != head_size:
        raise config.error("query_pre_attn_scalar", "must equal head_dim")
    kinds = [kind for key in ("layer_types", "mtp_layer_types") if key in config for kind in config.texts(key)]
    sliding = tuple(index < len(kinds) and kinds[index] == "sliding_attention" for index in range(blocks))
    other = config.section("attention_other_setting")
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    sliding_heads = config.integer("num_sliding_attention_heads", other.integer("num_attention_heads", heads))
    sliding_kv_heads = other.integer("num_attention_groups", kv_heads)
    for kind, share, used in (("full_attention", 0.5, not all(sliding)), ("sliding_attention", 1.0, any(sliding))):
        if used and rope_settings(config, kind).number("partial_rotary_factor", 1.0) != share:
            raise config.error("partial_rotary_factors", f"must be {share} for {kind} layers")
    return {
        "attention.head_count": tuple(sliding_heads if each else heads for each in sliding),
        "attention.head_count_kv": tuple(sliding_kv_heads if each else kv_heads for each in sliding),
        "attention.sliding_window": config.integer("sliding_window", None if any(sliding) else 0),
        "attention.sliding_window_pattern": sliding,
        "rope.dimension_count": None,
        "rope.freq_base_swa": rope_settings(config, "sliding_attention").number("rope_theta"),
        "expert_weights_scale": config.number("moe_router_scaling_factor", 1.0),
        "swiglu_clamp_exp": _limits(config, "swiglu_limits", blocks),
        "swiglu_clamp_shexp": _limits(config, "swiglu_limits_shared", blocks),
    }


def _limits(config: Metadata, key: str, blocks: int) -> tuple[float, ...]:
    given = config.get(key, [])
    padded = [limit or 0.0 for limit in given] + [0.0] * blocks if isinstance(given, list) else given
    return Metadata(config.source, {key: padded}).numbers(key, blocks)

"""Translates a config.json into GGUF's keys."""

from typing import Any

from crosstie.plugins.files.folders.config import GEMMAS, HYBRIDS
from crosstie.plugins.files.folders.rope import rope_keys, rope_settings
from crosstie.plugins.files.metadata import Metadata

_MAX_HEAD_SIZE = 2**12
_PARTLY_ROTATED = (*HYBRIDS, "step35", "phi3", "gemma4")


def translate(config: Metadata, architecture: str, layers: int, mtp_blocks: int) -> dict[str, Any]:
    width, heads = config.integer("hidden_size", minimum=1), config.integer("num_attention_heads", minimum=1)
    head_size = config.integer("head_dim", min(width // heads, _MAX_HEAD_SIZE), minimum=2, maximum=_MAX_HEAD_SIZE)
    rotated_share = 0.25 if architecture in HYBRIDS else 1.0
    if architecture not in _PARTLY_ROTATED and rope_settings(config).number("partial_rotary_factor", 1.0) != 1:
        raise config.error("partial_rotary_factor", f"must be 1 in a {architecture} model")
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
        **rope_keys(config, head_size, rotated_share),
    }
    if architecture in ("qwen3moe", "qwen35moe", "qwen3next", "step35"):
        keys |= _expert_keys(config, architecture)
    if architecture in HYBRIDS:
        keys |= _delta_net_keys(config, layers, mtp_blocks)
    if architecture == "step35":
        keys |= _step_keys(config, head_size, layers + mtp_blocks)
    elif architecture not in HYBRIDS:
        keys |= _window_keys(config, layers)
    if architecture in GEMMAS:
        keys |= _gemma_keys(config)
    if architecture == "gemma4":
        keys |= _gemma4_keys(config, keys["attention.sliding_window_pattern"])
    if architecture == "phi3":
        keys["rope.scaling.original_context_length"] = config.integer("original_max_position_embeddings", 4096)
    if architecture == "gpt-oss":
        keys |= {
            "expert_count": config.integer("num_experts", minimum=1),
            "expert_used_count": config.integer("num_experts_per_tok", 4, minimum=1),
            "expert_feed_forward_length": config.integer("intermediate_size", minimum=1),
            "swiglu_clamp_exp": config.number("swiglu_limit", 7.0),
        }
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def _window_keys(config: Metadata, layers: int) -> dict[str, Any]:
    kind = config.text("model_type")
    if kind == "llama" or (kind.startswith("qwen") and not config.flag("use_sliding_window", False)):
        return {}
    if "layer_types" in config and kind not in ("mistral", "phi3", "qwen3_moe"):
        sliding = [each == "sliding_attention" for each in config.texts("layer_types")]
    elif kind in ("qwen2", "qwen3"):
        sliding = [index >= config.integer("max_window_layers", 28) for index in range(layers)]
    elif kind in (*GEMMAS, "gpt_oss"):
        period = 2 if kind == "gpt_oss" else config.integer("sliding_window_pattern", 6, minimum=1)
        sliding = [(index + 1) % period > 0 for index in range(layers)]
    elif "layer_types" in config and len(set(config.texts("layer_types"))) > 1:
        raise config.error("layer_types", f"must all be alike in a {kind} model")
    else:
        sliding = [True] * layers
    if len(sliding) < layers:
        raise config.error("layer_types", f"must hold {layers} values, not {len(sliding)}")
    if kind == "gemma4":
        sliding[layers - 1] = False
    return {
        "attention.sliding_window": config.integer("sliding_window", 0),
        "attention.sliding_window_pattern": tuple(sliding),
    }


def _gemma_keys(config: Metadata) -> dict[str, Any]:
    sliding = rope_settings(config, "sliding_attention")
    if sliding.text("rope_type") != "default" or sliding.number("partial_rotary_factor", 1.0) != 1:
        raise config.error("rope_parameters", "must leave the rope of sliding layers whole and unscaled")
    keys = {"rope.freq_base_swa": sliding.number("rope_theta")}
    if "final_logit_softcapping" in config:
        keys["final_logit_softcapping"] = config.number("final_logit_softcapping")
    if config["model_type"] == "gemma3":
        if (scalar := config.number("query_pre_attn_scalar")) <= 0:
            raise config.error("query_pre_attn_scalar", "must be above 0")
        keys["attention.scale"] = scalar**-0.5
    return keys


def _gemma4_keys(config: Metadata, sliding: tuple[bool, ...]) -> dict[str, Any]:
    size, key_heads = config.integer("head_dim"), config.integer("num_key_value_heads")
    full_size, full_key_heads = config.integer("global_head_dim", 512), key_heads
    if config.flag("attention_k_eq_v", False):
        full_key_heads = config.integer("num_global_key_value_heads", key_heads)
    if "per_layer_config" in config:
        full = _full_layer_config(config, sliding)
        full_size, full_key_heads = full.integer("head_dim", size), full.integer("num_key_value_heads", key_heads)
    if not 2 <= full_size <= _MAX_HEAD_SIZE:
        raise config.error("global_head_dim", f"must be from 2 to {_MAX_HEAD_SIZE:,}, not {full_size:,}")
    keys: dict[str, Any] = {
        **rope_keys(config, full_size, 1.0),
        **dict.fromkeys(("attention.key_length", "attention.value_length"), full_size),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), size),
        "attention.head_count_kv": tuple(key_heads if each else full_key_heads for each in sliding),
        "attention.shared_kv_layers": config.integer("num_kv_shared_layers", 0),
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0),
    }
    if full_key_heads == key_heads:
        keys["attention.head_count_kv"] = key_heads
    return keys | (_expert_keys(config, "gemma4") if config.flag("enable_moe_block", False) else {})


def _full_layer_config(config: Metadata, sliding: tuple[bool, ...]) -> Metadata:
    """What sets the full layers apart, which must be the same for each of them."""
    by_layer = {
        key.rpartition(".")[2].lstrip("0") or "0": each for key, each in config.section("per_layer_config").items()
    }
    full = by_layer.get(str(sliding.index(False)), {})
    expected = {str(index): full for index, slides in enumerate(sliding) if full and not slides}
    if by_layer != expected or not isinstance(full, dict) or full.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.error("per_layer_config", "may only give all full layers one head_dim and num_key_value_heads")
    return Metadata(config.source, full)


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
    if rope_settings(config, "sliding_attention").text("rope_type") != "default":
        raise config.error("rope_parameters", "must leave the rope of sliding layers unscaled")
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

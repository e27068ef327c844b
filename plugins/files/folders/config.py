"""Reads a config.json, and refuses what it asks for that no architecture here does."""

from pathlib import Path
from typing import Any

from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.text_files import read_object

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
GEMMAS = ("gemma3", "gemma4")
_ARCHITECTURES = {
    **{"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"},
    **{"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"},
    **{"step3p5": "step35", "step3p7": "step35"},
    **{"gemma3": "gemma3", "gemma4": "gemma4", "gpt_oss": "gpt-oss", "phi3": "phi3"},
}
_SYNONYMS = {
    "num_key_value_heads": ("num_attention_groups",),
    "num_experts": ("moe_num_experts", "n_routed_experts", "num_local_experts"),
    "num_experts_per_tok": ("moe_top_k", "top_k_experts"),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "shared_expert_intermediate_size": ("share_expert_dim", "share_expert_dims"),
    "norm_topk_prob": ("norm_expert_weight",),
}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072}
_GEMMA |= {"hidden_size": 2304, "rope_theta": 1_000_000, "rope_local_base_freq": 10_000}
_GEMMA4_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
# What transformers assumes of a key that is left out, where it differs from one model type to another.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    "gemma3": _GEMMA | {"vocab_size": 262_208, "sliding_window": 4096, "query_pre_attn_scalar": 256},
    "gemma4": {**_GEMMA, "sliding_window": 512, "hidden_size_per_layer_input": 256, "rope_parameters": _GEMMA4_ROPE},
    "gpt_oss": {"rms_norm_eps": 1e-5, "rope_theta": 150_000.0, "head_dim": 64, "sliding_window": 128},
}
# Settings that would change the results, with the values at which they do not.
_NOT_APPLIED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "swiglu_alpha": (1.702,),
    "moe_router_activation": ("sigmoid",),
    **dict.fromkeys(("attn_logit_softcapping", "clip_qkv"), (0,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("attention_multiplier", "scale_emb", "scale_depth"), ()),
}


def read_config(path: Path) -> tuple[str, Metadata]:
    """The GGUF architecture, and the settings of the text model, each under one name."""
    outer = read_object(path)
    kind = Metadata(str(path), outer).text("model_type").removesuffix("_text")
    if kind not in _ARCHITECTURES:
        raise ModelFileError(
            f"{path} has the unknown architecture {kind!r}; model folders may be of {', '.join(_ARCHITECTURES)}"
        )
    inner = outer.get("text_config")
    values = _DEFAULTS.get(kind, {}) | outer | (inner if isinstance(inner, dict) else {}) | {"model_type": kind}
    if kind == "gpt_oss" and not values.get("rope_parameters") and not values.get("rope_scaling"):
        values["rope_parameters"] = _GPT_OSS_ROPE
    for name, others in _SYNONYMS.items():
        values[name] = next((values[each] for each in (name, *others) if values.get(each) is not None), None)
    config = Metadata(str(path), values)
    _refuse_quantised(config)
    _refuse_unapplied(config, _ARCHITECTURES[kind])
    return _ARCHITECTURES[kind], config


def _refuse_quantised(config: Metadata) -> None:
    remedy = "whose weights crosstie cannot decode; use the unquantised model, or a GGUF file"
    if "quantization" in config:
        raise config.error("quantization", f"is that of MLX, {remedy}")
    for key in ("quantization_config", "compression_config"):
        method = config.section(key).text("quant_method", "an unnamed tool")
        if key in config and (config["model_type"], method) != ("gpt_oss", "mxfp4"):
            raise config.error(key, f"is that of {method}, {remedy}")


def _refuse_unapplied(config: Metadata, architecture: str) -> None:
    unapplied = dict(_NOT_APPLIED)
    if architecture != "gemma4":
        unapplied["per_layer_config"] = ({},)
    if architecture not in GEMMAS:
        unapplied["final_logit_softcapping"] = (0,)
    for key, harmless in unapplied.items():
        if key in config and config[key] not in harmless:
            raise config.error(key, f"is {config[key]!r}, which crosstie does not apply")
    if architecture in GEMMAS:
        if config.text("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise config.error("hidden_activation", f"must be gelu_pytorch_tanh, not {config['hidden_activation']!r}")
    elif architecture != "step35" and config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.error("hidden_act", f"must be silu, not {config['hidden_act']!r}")
    kinds = {"full_attention", "linear_attention" if architecture in HYBRIDS else "sliding_attention"}
    if "layer_types" in config and (others := sorted(set(config.texts("layer_types")) - kinds)):
        raise config.error("layer_types", f"holds {others[0]}, which no {architecture} model has")

"""Gives a checkpoint's tensors their GGUF names."""

import re
from collections.abc import Mapping

from crosstie.core.graph import Constant
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.folders.config import GEMMAS, HYBRIDS

_PARTS = ("gate", "up", "down")
_GLOBAL = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_GLOBAL |= {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_QWEN_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_QWEN_MTP |= {"norm": "shared_head.norm"}
_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.g_proj": "attn_gate",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS},
    **{f"{owner}.gate": "ffn_gate_inp" for owner in ("mlp", "moe")},
    **{f"{owner}.{part}_proj": f"ffn_{part}_exps" for owner in ("mlp.experts", "moe") for part in (*_PARTS, "gate_up")},
    **{
        f"{owner}.{part}_proj": f"ffn_{part}_shexp"
        for owner in ("mlp.shared_expert", "mlp.shared_experts", "share_expert")
        for part in _PARTS
    },
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    **dict.fromkeys(("mlp.router", "router.proj"), "ffn_gate_inp"),
    **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate_up", "down")},
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{which}": f"post_ffw_norm{which}" for which in ("", "_1", "_2")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.output": "nextn.shared_head_head",
    "shared_head.head": "nextn.shared_head_head",
}
_PARAMETERS = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **{
        f"mlp.experts.{part}_proj_{piece}": f"ffn_{part}_exps.{piece}"
        for part in ("gate_up", "down")
        for piece in ("bias", "blocks", "scales")
    },
    "moe.router_bias": "exp_probs_b.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
_WRAPPERS = re.compile(r"^(model\.|language_model\.)*")
_NOT_FOR_TEXT = re.compile(
    r"^(visual|vision_model|vit_large_projector|multi_modal_projector|(vision|audio)_tower|embed_(vision|audio))\."
    r"|\.inv_freq$"
)
_LAYER = re.compile(r"(?P<mtp>mtp\.)?layers\.(?P<index>\d{1,4})\.(transformer\.)?(?P<rest>.+)", re.ASCII)
_ONE_EXPERT = re.compile(r"(mlp\.experts)\.(\d{1,5})(\..+)", re.ASCII)


def rename(stored: Mapping[str, Constant], architecture: str, layers: int, source: str) -> dict[str, Constant]:
    """MTP blocks follow the `layers` of the trunk. An expert that is stored alone gets its number after a colon."""
    modules = dict(_MODULES)
    if architecture in (*HYBRIDS, *GEMMAS, "gpt-oss"):
        modules["post_attention_layernorm"] = "post_attention_norm"
    renamed: dict[str, Constant] = {}
    for name, tensor in stored.items():
        short = _WRAPPERS.sub("", name)
        if not _NOT_FOR_TEXT.search(short):
            try:
                new = _gguf_name(short, modules, layers)
            except KeyError:
                # To leave it out would change the model's results without a word.
                raise ModelFileError(f"{source} has the tensor {name}, which no {architecture} model has") from None
            if new in renamed:
                raise ModelFileError(f"{source} has the tensor {name}, and another that also stands for {new}")
            renamed[new] = tensor
    return renamed


def _gguf_name(name: str, modules: Mapping[str, str], layers: int) -> str:
    if layer := _LAYER.fullmatch(name):
        return f"blk.{int(layer['index']) + layers * bool(layer['mtp'])}.{_in_layer(layer['rest'], modules)}"
    module, suffix = _split(name)
    if module.startswith("mtp."):
        return f"blk.{layers}.{modules[_QWEN_MTP[module.removeprefix('mtp.')]]}{suffix}"
    return _GLOBAL[module] + suffix


def _in_layer(name: str, modules: Mapping[str, str]) -> str:
    if name in _PARAMETERS:
        return _PARAMETERS[name]
    if expert := _ONE_EXPERT.fullmatch(name):
        return f"{_in_layer(expert[1] + expert[3], modules)}:{int(expert[2])}"
    module, suffix = _split(name)
    return modules[module] + suffix


def _split(name: str) -> tuple[str, str]:
    return (
        (name.removesuffix(".bias"), ".bias") if name.endswith(".bias") else (name.removesuffix(".weight"), ".weight")
    )

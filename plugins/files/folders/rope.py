"""Rotary settings, which configs have spelt in several ways."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.plugins.files.metadata import Metadata

_KINDS = ("default", "llama3", "linear", "yarn", "longrope", "proportional")
_KNOWN = {
    *("rope_type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "long_factor", "short_factor"),
    # These make no difference to text.
    *("mrope_section", "mrope_interleaved", "finetuned"),
}
_NEVER_TURNS = 1e30


def rope_settings(config: Metadata, layer_type: str = "full_attention") -> Metadata:
    """The settings for one type of layer, in the spelling of `rope_parameters`."""
    values: dict[str, Any] = {"rope_type": "default", "rope_theta": 10_000.0}
    kinds = config.texts("layer_types") if "layer_types" in config else ()
    layer = kinds.index(layer_type) if layer_type in kinds else 0
    for key in ("rope_theta", "partial_rotary_factor", "partial_rotary_factors"):
        if key in config:
            values[key.removesuffix("s")] = config.numbers(key, layer + 1)[layer]
    if layer_type == "sliding_attention" and "rope_local_base_freq" in config:
        values["rope_theta"] = config.number("rope_local_base_freq")
    # People add `rope_scaling` by hand to a file that has the other, so it wins.
    for given in map(config.section, ("rope_parameters", "rope_scaling")):
        by_layer = any(kind in given for kind in ("full_attention", "sliding_attention"))
        if by_layer or layer_type == "full_attention":
            section = given.section(layer_type) if by_layer else given
            named = {name.rpartition(".")[2]: value for name, value in section.items()}
            values |= {"rope_type": named.pop("type", values["rope_type"])} | named
    original = "original_max_position_embeddings"
    values[original] = config.get(original, values.get(original, config.get("max_position_embeddings")))
    if config["model_type"] == "phi3" and values["rope_type"] in ("su", "yarn"):
        values["rope_type"] = "longrope"
    rope = Metadata(config.source, values)
    if unknown := sorted(values.keys() - _KNOWN):
        raise rope.error(unknown[0], "is a rope setting that crosstie does not apply")
    return rope


def rope_keys(config: Metadata, head_size: int, rotated_share: float) -> dict[str, object]:
    rope = rope_settings(config)
    kind = rope.text("rope_type")
    if kind not in _KINDS:
        raise rope.error("rope_type", f"must be one of {', '.join(_KINDS)}, not {kind!r}")
    share = 1.0 if kind == "proportional" else min(rope.number("partial_rotary_factor", rotated_share), 1.0)
    keys: dict[str, object] = {
        "rope.freq_base": rope.number("rope_theta"),
        "rope.dimension_count": int(head_size * share),
    }
    if kind == "linear" or (kind == "proportional" and "factor" in rope):
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
    if kind in ("yarn", "longrope"):
        original = rope.integer("original_max_position_embeddings", minimum=2)
        factor = rope.number("factor", config.integer("max_position_embeddings", original) / original)
        keys["rope.scaling.original_context_length"] = original
        if kind == "yarn":
            return keys | _yarn_keys(rope, factor)
        usual = math.sqrt(1 + math.log(max(factor, 1.0)) / math.log(original))
        keys["rope.scaling.attn_factor"] = rope.number("attention_factor", usual)
    return keys


def _yarn_keys(rope: Metadata, factor: float) -> dict[str, object]:
    keys: dict[str, object] = {"type": "yarn", "factor": factor, "yarn_truncate": rope.flag("truncate", True)}
    keys |= {f"yarn_{name}": rope.number(name) for name in ("beta_fast", "beta_slow") if rope.get(name)}
    if "attention_factor" in rope:
        keys["yarn_attn_factor"] = rope.number("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(factor, 1.0))
        keys["yarn_attn_factor"] = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    elif "attn_factor" in rope:
        keys["attn_factor"] = rope.number("attn_factor")
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def rope_divisors(config: Metadata, metadata: Metadata) -> dict[str, Constant]:
    """The kinds of scaling that GGUF stores as tensors, which divide each frequency."""
    rope, pairs = rope_settings(config), metadata.integer("attention.key_length") // 2
    kind = rope.text("rope_type")
    if kind == "longrope":
        return {f"rope_factors_{each}.weight": _constant(rope.numbers(f"{each}_factor")) for each in ("long", "short")}
    if kind == "proportional":
        turning = np.arange(1, pairs + 1) <= rope.number("partial_rotary_factor", 1.0) * pairs
        return {"rope_freqs.weight": _constant(np.where(turning, 1.0, _NEVER_TURNS))}
    if kind != "llama3":
        return {}
    rotated = metadata.integer("rope.dimension_count", pairs, minimum=2)
    factor, low, high = rope.number("factor"), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if factor <= 0 or rope.number("rope_theta") <= 0:
        raise rope.error("factor", "and rope_theta must be above 0")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, rotated - 1, 2) / rotated)
    turns = rope.integer("original_max_position_embeddings") * frequencies / (2 * np.pi)
    # Pairs that turn often within the original context keep their frequency, and the slowest are slowed in full.
    kept = np.interp(turns, [low, high], [0.0, 1.0])
    divisors = np.ones(pairs)
    divisors[: len(kept)] = 1 / (kept + (1 - kept) / factor)
    return {"rope_freqs.weight": _constant(divisors)}


def _constant(values: ArrayLike) -> Constant:
    array = np.asarray(values, np.float32)
    return Constant(array.shape, ct.f32, lambda: array)

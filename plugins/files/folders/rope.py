"""Rotary settings, which configs have spelt in several ways."""

import numpy as np

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.plugins.files.metadata import Metadata

_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}


def rope_settings(config: Metadata, layer_type: str = "full_attention") -> Metadata:
    """The settings for one type of layer, in the spelling of `rope_parameters`."""
    values = {"rope_theta": 10_000.0, "original_max_position_embeddings": config.get("max_position_embeddings")}
    kinds = config.texts("layer_types") if "layer_types" in config else ()
    layer = kinds.index(layer_type) if layer_type in kinds else 0
    for key in ("rope_theta", "partial_rotary_factor", "partial_rotary_factors"):
        if key in config:
            values[key.removesuffix("s")] = config.numbers(key, layer + 1)[layer]
    key = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    given = config.section(key)
    if layer_type in given:
        given = given.section(layer_type)
    elif layer_type != "full_attention":
        return Metadata(config.source, values)
    values |= {name.rpartition(".")[2]: value for name, value in given.items()}
    return Metadata(config.source, {"rope_type": values.get("type", "default")} | values)


def rope_keys(rope: Metadata, head_size: int, rotated_share: float) -> dict[str, object]:
    keys: dict[str, object] = {
        "rope.freq_base": rope.number("rope_theta"),
        "rope.dimension_count": int(head_size * min(rope.number("partial_rotary_factor", rotated_share), 1.0)),
    }
    kind = rope.text("rope_type")
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    elif kind not in ("default", "llama3"):
        raise rope.error("rope_type", f"must be default, llama3, linear or yarn, not {kind!r}")
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope.integer("original_max_position_embeddings", minimum=1)
        keys |= {f"rope.scaling.{ours}": rope.number(theirs) for theirs, ours in _YARN_KEYS.items() if theirs in rope}
    return keys


def rope_divisors(config: Metadata, metadata: Metadata) -> dict[str, Constant]:
    """Llama 3's scaling, as the tensor that divides each frequency."""
    rope = rope_settings(config)
    if rope.text("rope_type") != "llama3":
        return {}
    head_size = metadata.integer("attention.key_length")
    rotated = metadata.integer("rope.dimension_count", head_size // 2, minimum=2)
    factor, low, high = rope.number("factor"), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if factor <= 0 or rope.number("rope_theta") <= 0:
        raise rope.error("factor", "and rope_theta must be above 0")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, rotated - 1, 2) / rotated)
    turns = rope.integer("original_max_position_embeddings") * frequencies / (2 * np.pi)
    # Pairs that turn often within the original context keep their frequency, and the slowest are slowed in full.
    kept = np.interp(turns, [low, high], [0.0, 1.0])
    divisors = np.ones(head_size // 2, np.float32)
    divisors[: len(kept)] = 1 / (kept + (1 - kept) / factor)
    return {"rope_freqs.weight": Constant(divisors.shape, ct.f32, lambda: divisors)}

"""Writes tiny seeded GGUF models of every architecture and weight type, for tests of devices and plugins."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import crosstie as ct

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next", "step35")
_HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
_WITH_EXPERTS = ("qwen3moe", "qwen35moe", "qwen3next", "step35")
# The gguf package cannot encode these types. For each, the offsets of a block's f16 fields, and centring values.
_RANDOM_BLOCKS = {
    "Q2_K": {80: 1.0, 82: 1.5},
    "Q3_K": {108: 1.0},
    "Q4_K": {0: 1.0, 2: 7.5},
    "Q5_K": {0: 1.0, 2: 15.5},
    "Q6_K": {208: 1.0},
    "IQ4_NL": {0: 1.0},
    "IQ4_XS": {0: 1.0},
}
WEIGHT_TYPES = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", *_RANDOM_BLOCKS)
END_OF_TEXT = 256

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Sizes:
    """The defaults suit every weight type: each row is whole blocks of 256. Even layers are recurrent, or slide."""

    layers: int = 2
    width: int = 256
    inner: int = 256
    vocabulary: int = 320
    context: int = 256
    query_heads: int = 4
    key_heads: int = 2
    head_size: int = 64
    experts: int = 4
    window: int = 8
    tied: bool = False


def write_tiny(
    path: str | os.PathLike[str],
    architecture: str = "llama",
    weight_type: str = "F16",
    *,
    seed: int = 0,
    heads: int = 0,
    tokenizer: bool = False,
    **sizes: Any,
) -> Path:
    """A model with random weights and norms, `heads` prediction heads, any of `Sizes`, and a tokenizer of bytes."""
    if architecture not in ARCHITECTURES:
        raise ct.Error(f"there is no tiny {architecture!r}; use one of {', '.join(ARCHITECTURES)}")
    chosen = Sizes(**sizes)
    tensors = random_tensors(architecture, chosen, heads, np.random.default_rng(seed))
    settings = tiny_settings(architecture, chosen, heads)
    return write_gguf(path, architecture, settings, tensors, weight_type, tokenizer=tokenizer)


def tiny_settings(architecture: str, s: Sizes, heads: int) -> dict[str, Any]:
    blocks = s.layers + heads
    settings: dict[str, Any] = {
        "block_count": blocks,
        "context_length": s.context,
        "embedding_length": s.width,
        "feed_forward_length": s.inner,
        "vocab_size": s.vocabulary,
        "attention.head_count": s.query_heads,
        "attention.head_count_kv": s.key_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10_000.0,
    }
    if heads:
        settings["nextn_predict_layers"] = heads
    if architecture in _WITH_EXPERTS:
        settings |= {"expert_count": s.experts, "expert_used_count": 2, "expert_feed_forward_length": s.inner}
        settings |= {"expert_shared_feed_forward_length": s.inner}
    if architecture in _HYBRIDS:
        settings |= {
            "full_attention_interval": 2,
            "rope.dimension_count": s.head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": s.head_size,
            "ssm.group_count": s.key_heads,
            "ssm.time_step_rank": s.query_heads,
            "ssm.inner_size": s.query_heads * s.head_size,
        }
    if architecture == "step35":
        settings |= {
            "attention.head_count": [s.query_heads] * blocks,
            "attention.head_count_kv": [s.key_heads] * blocks,
            "attention.sliding_window": s.window,
            "attention.sliding_window_pattern": [index % 2 == 0 for index in range(blocks)],
            "rope.freq_base_swa": 1_000.0,
            "expert_weights_norm": True,
            "expert_weights_scale": 1.5,
            "swiglu_clamp_exp": [1.5] * blocks,
            "swiglu_clamp_shexp": [2.0] * blocks,
        }
    return settings


def random_tensors(architecture: str, s: Sizes, heads: int, rng: np.random.Generator) -> dict[str, Floats]:
    tensors: dict[str, Floats] = {}
    hybrid, queries, keys = architecture in _HYBRIDS, s.query_heads * s.head_size, s.key_heads * s.head_size

    def matrix(name: str, *shape: int) -> None:
        tensors[f"{name}.weight"] = rng.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)

    def vector(name: str, size: int, low: float = 0.5, high: float = 1.5) -> None:
        tensors[name] = rng.uniform(low, high, size).astype(np.float32)

    def attention(at: str) -> None:
        for name, rows in (("q", queries * (1 + hybrid)), ("k", keys), ("v", keys)):
            matrix(f"{at}attn_{name}", rows, s.width)
            if architecture == "qwen2":
                vector(f"{at}attn_{name}.bias", rows, -0.5, 0.5)
        matrix(f"{at}attn_output", s.width, queries)
        for name in () if architecture in ("llama", "qwen2") else "qk":
            vector(f"{at}attn_{name}_norm.weight", s.head_size)
        if architecture == "step35":
            matrix(f"{at}attn_gate", s.query_heads, s.width)

    def delta_net(at: str) -> None:
        rates = {"ssm_ba": 2} if architecture == "qwen3next" else {"ssm_beta": 1, "ssm_alpha": 1}
        rows = {"attn_qkv": 2 * keys + queries, "attn_gate": queries} | {n: c * s.query_heads for n, c in rates.items()}
        for name, count in rows.items():
            matrix(at + name, count, s.width)
        matrix(f"{at}ssm_conv1d", 2 * keys + queries, 4)
        matrix(f"{at}ssm_out", s.width, queries)
        vector(f"{at}ssm_norm.weight", s.head_size)
        vector(f"{at}ssm_dt.bias", s.query_heads, -1, 1)
        vector(f"{at}ssm_a", s.query_heads, -0.5, -0.05)

    def gated(at: str, suffix: str, *stack: int) -> None:
        matrix(f"{at}ffn_gate{suffix}", *stack, s.inner, s.width)
        matrix(f"{at}ffn_up{suffix}", *stack, s.inner, s.width)
        matrix(f"{at}ffn_down{suffix}", *stack, s.width, s.inner)

    def experts(at: str) -> None:
        matrix(f"{at}ffn_gate_inp", s.experts, s.width)
        gated(at, "_exps", s.experts)
        if architecture != "qwen3moe":
            gated(at, "_shexp")
        if hybrid:
            matrix(f"{at}ffn_gate_inp_shexp", s.width)
        if architecture == "step35":
            vector(f"{at}exp_probs_b.bias", s.experts, -0.2, 0.2)

    for name in ("token_embd",) if s.tied else ("token_embd", "output"):
        matrix(name, s.vocabulary, s.width)
    vector("output_norm.weight", s.width)
    for index in range(s.layers + heads):
        at, predicts = f"blk.{index}.", index >= s.layers
        vector(f"{at}attn_norm.weight", s.width)
        vector(f"{at}{'post_attention' if hybrid else 'ffn'}_norm.weight", s.width)
        (delta_net if hybrid and index % 2 == 0 and not predicts else attention)(at)
        if architecture in _WITH_EXPERTS and not (architecture == "step35" and (predicts or not index)):
            experts(at)
        else:
            gated(at, "")
        if predicts:
            matrix(f"{at}nextn.eh_proj", s.width, 2 * s.width)
            for name in ("enorm", "hnorm", "shared_head_norm"):
                vector(f"{at}nextn.{name}.weight", s.width)
            if architecture == "step35":
                matrix(f"{at}nextn.shared_head_head", s.vocabulary, s.width)
    return tensors


def write_gguf(
    path: str | os.PathLike[str],
    architecture: str,
    settings: Mapping[str, Any],
    tensors: Mapping[str, Floats],
    weight_type: str,
    *,
    tokenizer: bool = False,
) -> Path:
    """Matrices take the weight type. In a type that the gguf package cannot encode, only their spread is kept."""
    if weight_type.upper() not in WEIGHT_TYPES:
        raise ct.Error(f"there is no weight type {weight_type!r}; use one of {', '.join(WEIGHT_TYPES)}")
    kind, writer = gguf.GGMLQuantizationType[weight_type.upper()], gguf.GGUFWriter(os.fspath(path), architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in settings.items():
        add: Any = adders.get(type(value), writer.add_string)
        add(f"{architecture}.{key}", value)
    if tokenizer:
        _add_byte_tokenizer(writer, len(tensors["token_embd.weight"]))
    else:
        writer.add_tokenizer_model("none")
    for name, values in tensors.items():
        if values.ndim == 1 or "ssm_conv1d" in name or "ffn_gate_inp" in name:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, _encoded(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _encoded(values: Floats, kind: gguf.GGMLQuantizationType) -> NDArray[Any]:
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    if values.shape[-1] % weights:
        raise ct.Error(f"rows of {values.shape[-1]} are not whole {kind.name} blocks of {weights}")
    if kind.name not in _RANDOM_BLOCKS:
        return gguf.quantize(values, kind)
    rng = np.random.default_rng(values.reshape(-1)[:4].view(np.uint32))
    blocks = rng.integers(0, 256, (values.size // weights, nbytes), np.uint8)

    def with_scale(scale: float) -> NDArray[np.uint8]:
        for offset, factor in _RANDOM_BLOCKS[kind.name].items():
            blocks[:, offset : offset + 2] = np.array([scale * factor], np.float16).view(np.uint8)
        return blocks

    spread = gguf.dequantize(with_scale(1.0)[:64], kind).std()
    return with_scale(float(values.std() / spread)).reshape(*values.shape[:-1], -1)


def _add_byte_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    """Token n is byte n, in byte-level BPE's spelling. The one merge, which readers insist on, is of two zero bytes."""
    if vocabulary < END_OF_TEXT + 2:
        raise ct.Error(f"a tokenizer of bytes needs a vocabulary of {END_OF_TEXT + 2}, not {vocabulary}")
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    tokens = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    unused = [f"<unused{token}>" for token in range(END_OF_TEXT + 2, vocabulary)]
    types = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "<|endoftext|>", tokens[0] * 2, *unused])
    writer.add_token_types([*[types.NORMAL] * 256, types.CONTROL, types.NORMAL, *[types.UNUSED] * len(unused)])
    writer.add_token_merges([f"{tokens[0]} {tokens[0]}"])
    writer.add_eos_token_id(END_OF_TEXT)
    writer.add_add_bos_token(False)

"""The changes of layout and value that set GGUF's tensors apart from a checkpoint's. Each happens on load."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.core.graph.dtypes import from_stored
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.folders.config import HYBRIDS
from crosstie.plugins.files.folders.gpt_oss import expert_stacks
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.quantising import KEPT_EXACT

Weights = dict[str, Constant]


def transform(stored: Mapping[str, Constant], metadata: Metadata) -> Weights:
    architecture = metadata.text("general.architecture")
    weights = _stack_experts(stored, metadata)
    if architecture == "gpt-oss":
        weights = expert_stacks(weights, metadata.source)
    for name in list(weights):
        block, role = _split(name)
        shape = weights[name].shape
        if role in ("ssm_conv1d.weight", "attn_gate.weight", "ffn_gate_inp.weight") and len(shape) > 2:
            weights[name] = _reshaped(weights[name], (shape[0], int(np.prod(shape[1:]))))
        if len(shape) == 1 or name.endswith((*KEPT_EXACT, ".bias")):
            weights[name] = _in_f32(weights[name], _change_of_value(name, architecture))
        if role == "ffn_gate_inp_shexp.weight":
            weights[name] = _reshaped(weights[name], (int(np.prod(shape)),))
        if role == "ffn_gate_up_exps.weight" and architecture != "gemma4":
            weights |= _gate_and_up(block, weights.pop(name), metadata)
        elif role == "ssm_in.weight":
            weights |= _regrouped_projections(block, weights.pop(name), metadata)
        elif architecture == "llama" and role.startswith(("attn_q.", "attn_k.")):
            weights[name] = _interleaved_pairs(name, weights[name], metadata)
        elif architecture in ("qwen35", "qwen35moe") and f"{block}ssm_a" in stored:
            weights[name] = _tiled_value_heads(name, weights[name], metadata)
    return weights


def _split(name: str) -> tuple[str, str]:
    role = name.split(".", 2)[2] if name.startswith("blk.") else name
    return name.removesuffix(role), role


def _change_of_value(name: str, architecture: str) -> Callable[[NDArray[Any]], NDArray[Any]]:
    if name.endswith(".ssm_a"):
        return lambda logarithm: -np.exp(logarithm)
    if (
        architecture in (*HYBRIDS, "step35", "gemma3")
        and name.endswith("norm.weight")
        and not name.endswith("ssm_norm.weight")
    ):
        return lambda offset: offset + 1
    return lambda values: values


def _in_f32(weight: Constant, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Constant:
    return Constant(weight.shape, ct.f32, lambda: change(from_stored(weight.load(), weight.dtype).astype(np.float32)))


def _reshaped(weight: Constant, shape: tuple[int, ...]) -> Constant:
    return Constant(shape, weight.dtype, lambda: weight.load().reshape(shape))


def _taken(weight: Constant, order: NDArray[np.intp], axis: int) -> Constant:
    shape = (*weight.shape[:axis], order.size, *weight.shape[axis + 1 :])
    return Constant(shape, weight.dtype, lambda: weight.load().take(order.reshape(-1), axis))


def _positions(name: str, weight: Constant, axis: int, expected: int, metadata: Metadata) -> NDArray[np.intp]:
    """The indices of an axis, which must have the length that the settings give it."""
    if len(weight.shape) <= axis or weight.shape[axis] != expected:
        raise ModelFileError(
            f"{metadata.source}: tensor {name} has the shape {list(weight.shape)}, "
            f"but config.json calls for {expected:,} on axis {axis}"
        )
    return np.arange(expected)


def _stack_experts(stored: Mapping[str, Constant], metadata: Metadata) -> Weights:
    weights, groups = {}, defaultdict[str, dict[int, Constant]](dict)
    for name, weight in stored.items():
        stacked, colon, number = name.partition(":")
        if colon:
            groups[stacked][int(number)] = weight
        else:
            weights[name] = weight
    for name, experts in groups.items():
        count = metadata.integer("expert_count")
        alike = len({(each.shape, each.dtype) for each in experts.values()}) == 1
        if not (alike and len(experts) == max(experts) + 1 == count):
            raise ModelFileError(f"{metadata.source}: {name} must be made of {count} experts of one shape and type")
        weights[name] = _stacked([experts[number] for number in range(count)])
    return weights


def _stacked(parts: list[Constant]) -> Constant:
    shape, dtype = (len(parts), *parts[0].shape), parts[0].dtype

    def load() -> NDArray[Any]:
        # One part is mapped at a time, as each mapping holds a file descriptor.
        stack = np.empty(shape, dtype.stored_as)
        for index, part in enumerate(parts):
            stack[index] = part.load()
        return stack

    return Constant(shape, dtype, load)


def _gate_and_up(block: str, weight: Constant, metadata: Metadata) -> Weights:
    size = metadata.integer("expert_feed_forward_length")
    gate, up = _positions(f"{block}ffn_gate_up_exps", weight, 1, 2 * size, metadata).reshape(2, size)
    return {
        f"{block}ffn_gate_exps.weight": _taken(weight, gate, 1),
        f"{block}ffn_up_exps.weight": _taken(weight, up, 1),
    }


def _interleaved_pairs(name: str, weight: Constant, metadata: Metadata) -> Constant:
    """The checkpoint rotates the two halves of a head against each other, and GGUF rotates neighbours."""
    heads = metadata.integer("attention.head_count" if ".attn_q." in name else "attention.head_count_kv")
    half = metadata.integer("attention.key_length") // 2
    rows = _positions(name, weight, 0, heads * 2 * half, metadata)
    return _taken(weight, rows.reshape(heads, 2, half).swapaxes(1, 2), 0)


def _delta_net_sizes(metadata: Metadata) -> tuple[int, int, int, int]:
    """Key heads, the size of one, value heads to a key head, and the size of one of those."""
    key_heads, value_heads = metadata.integer("ssm.group_count"), metadata.integer("ssm.time_step_rank")
    if value_heads % key_heads:
        raise ModelFileError(f"{metadata.source}: linear_num_value_heads must be a multiple of linear_num_key_heads")
    value_size = metadata.integer("ssm.inner_size") // value_heads
    return key_heads, metadata.integer("ssm.state_size"), value_heads // key_heads, value_size


def _regrouped_projections(block: str, weight: Constant, metadata: Metadata) -> Weights:
    """The checkpoint has q, k, v and z for one key head after another. GGUF has all of q, then k and v; and z apart."""
    heads, key_size, ratio, value_size = _delta_net_sizes(metadata)
    rows = _positions(f"{block}ssm_in", weight, 0, heads * 2 * (key_size + ratio * value_size), metadata)
    *qkv, z = np.split(rows.reshape(heads, -1), np.cumsum([key_size, key_size, ratio * value_size]), axis=1)
    return {
        f"{block}attn_qkv.weight": _taken(weight, np.concatenate(qkv, axis=None), 0),
        f"{block}attn_gate.weight": _taken(weight, z, 0),
    }


def _tiled_value_heads(name: str, weight: Constant, metadata: Metadata) -> Constant:
    """The checkpoint groups value heads by their key head. GGUF cycles through the key heads."""
    heads, key_size, ratio, value_size = _delta_net_sizes(metadata)
    # For each tensor: the axis of the heads, what precedes them there, and the size of one.
    layouts = {
        **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), (0, 2 * heads * key_size, value_size)),
        **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), (0, 0, 1)),
        "attn_gate.weight": (0, 0, value_size),
        "ssm_out.weight": (1, 0, value_size),
    }
    role = _split(name)[1]
    if ratio == 1 or role not in layouts:
        return weight
    axis, lead, size = layouts[role]
    order = _positions(name, weight, axis, lead + heads * ratio * size, metadata)
    tiled = order[lead:].reshape(heads, ratio, size).swapaxes(0, 1)
    return _taken(weight, np.concatenate([order[:lead], tiled], axis=None), axis)

"""Quantises a model's matrices as they load, and keeps the results in the cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie.core.cache import cached
from crosstie.core.graph import Constant
from crosstie.core.graph.dtypes import Q4_0, Q8_0
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.weight_types import CONVERTED_TYPES, encoded

QUANT_TYPES = {dtype.name: dtype for dtype in (Q8_0, Q4_0)}

# Routers decide between near ties, and convolutions have rows shorter than a block.
KEPT_EXACT = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "ssm_conv1d.weight")
# Four bits in the matrix that makes the logits cost more accuracy than anywhere else.
_VOCABULARY_MATRICES = ("token_embd.weight", "output.weight", "embed_tokens.weight", "shared_head_head.weight")
_CACHE_SHARES = 100
_CACHE_VERSION = 1


def quant_type(name: str) -> ct.DType:
    if name.strip().upper() not in QUANT_TYPES:
        raise ModelFileError(
            f"weights cannot be quantised to {name!r} on load; use {' or '.join(QUANT_TYPES)}, or a GGUF file"
        )
    return QUANT_TYPES[name.strip().upper()]


def quantised(weights: Mapping[str, Constant], dtype: ct.DType, files: Sequence[Path]) -> dict[str, Constant]:
    """`files` are all that the weights depend on. A change to any of them is a new model to the cache."""
    if found := {weight.dtype.name for weight in weights.values() if weight.dtype.quantised}:
        raise ModelFileError(f"{files[0]} is already quantised ({', '.join(sorted(found))}); leave out --quant")
    origin = _origin(files)
    result = dict(weights)
    for name, weight in weights.items():
        is_matrix = len(weight.shape) > 1 and not name.endswith(".bias")
        if is_matrix and weight.shape[-1] % dtype.block == 0 and not name.endswith(KEPT_EXACT):
            target = Q8_0 if ".".join(name.split(".")[-2:]) in _VOCABULARY_MATRICES else dtype
            result[name] = _on_load(weight, target, repr((_CACHE_VERSION, origin, name, target)))
    return result


def converted(weights: Mapping[str, Constant], files: Sequence[Path]) -> dict[str, Constant]:
    """With Q8_0 in place of each type that no device reads."""
    origin = _origin(files)
    return {
        name: _on_load(weight, Q8_0, repr((_CACHE_VERSION, origin, name, Q8_0)))
        if weight.dtype.name in CONVERTED_TYPES
        else weight
        for name, weight in weights.items()
    }


def _origin(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]


def _on_load(weight: Constant, dtype: ct.DType, key: str) -> Constant:
    def load() -> NDArray[np.uint8]:
        blocks = cached("weights", key, lambda: encoded(weight, dtype), shares=_CACHE_SHARES)
        return np.frombuffer(blocks, np.uint8).reshape(*weight.shape[:-1], -1)

    return Constant(weight.shape, dtype, load)

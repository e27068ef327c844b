"""GGUF's weight types: those that devices read as they are, and those that become Q8_0 as they load."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.core.graph.dtypes import WEIGHT_TYPES, dtype_of
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.gguf_header import TensorEntry

CONVERTED_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4")
_NATIVE_NAMES = {
    **{0: "f32", 1: "f16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K"},
    **{12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS", 26: "i32", 30: "bf16", 39: "MXFP4"},
}
_CHUNK_VALUES = 2**18


def stored_type(source: str, entry: TensorEntry) -> ct.DType:
    """One that is named in CONVERTED_TYPES only describes the blocks in the file, and must not reach a device."""
    if entry.type_id in _NATIVE_NAMES:
        return dtype_of(_NATIVE_NAMES[entry.type_id])
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    name = {kind.value: kind.name for kind in GGMLQuantizationType}.get(entry.type_id, f"number {entry.type_id}")
    if name not in CONVERTED_TYPES:
        known = [*(dtype.name.upper() for dtype in WEIGHT_TYPES), *CONVERTED_TYPES]
        raise ModelFileError(
            f"{source}: tensor {entry.name} has the weight type {name}, which crosstie cannot decode; "
            f"use a file in {', '.join(known)}"
        )
    block, itemsize = GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    return ct.DType(name, itemsize, block)


def encoded(weight: Constant, dtype: ct.DType) -> bytes:
    """The blocks of `dtype` that are nearest to a weight of floats, or of a converted type."""
    from gguf import GGMLQuantizationType, quants

    stored = weight.dtype
    decode = functools.partial(quants.dequantize, qtype=GGMLQuantizationType[stored.name.upper()])
    blocks: NDArray[np.uint8] = np.ascontiguousarray(weight.load()).view(np.uint8)
    blocks = blocks.reshape(-1, max(dtype.block // stored.block, 1) * stored.itemsize)
    chunks = np.array_split(blocks, math.ceil(math.prod(weight.shape) / _CHUNK_VALUES))
    kind = GGMLQuantizationType[dtype.name]
    return b"".join(quants.quantize(decode(chunk).reshape(-1), kind).tobytes() for chunk in chunks)

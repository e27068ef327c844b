"""gpt-oss's experts, which a checkpoint stores transposed or in MXFP4, with the rows of gate and up in turn."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.core.graph.dtypes import MXFP4
from crosstie.plugins.files.errors import ModelFileError


def expert_stacks(stored: Mapping[str, Constant], source: str) -> dict[str, Constant]:
    weights = {}
    for name, weight in stored.items():
        stem, _, piece = name.rpartition(".")
        if not stem.endswith("_exps"):
            weights[name] = weight
            continue
        if piece == "scales" and f"{stem}.blocks" in stored:
            continue
        if piece == "blocks":
            scales = stored.get(f"{stem}.scales")
            if len(weight.shape) != 4 or not scales or weight.shape != (*scales.shape, MXFP4.block // 2):
                raise ModelFileError(f"{source}: the blocks and the scales of {stem} do not make an MXFP4 tensor")
            if weight.dtype is not ct.u8 or scales.dtype is not ct.u8:
                raise ModelFileError(f"{source}: the blocks and the scales of {stem} must be bytes")
            weight, piece = _mxfp4(weight, scales), "weight"
        elif len(weight.shape) != (2 if piece == "bias" else 3):
            raise ModelFileError(f"{source}: tensor {name} cannot have the shape {list(weight.shape)}")
        elif piece == "weight":
            weight = _transposed(weight)
        if "gate_up" in stem:
            for first, part in enumerate(("gate", "up")):
                weights[f"{stem.replace('gate_up', part)}.{piece}"] = _every_other_row(weight, first)
        else:
            weights[f"{stem}.{piece}"] = weight
    return weights


def _mxfp4(blocks: Constant, scales: Constant) -> Constant:
    """The checkpoint pairs neighbours in a byte. GGUF pairs the halves of a block, and leads with its scale."""
    experts, rows, count = scales.shape

    def load() -> NDArray[np.uint8]:
        packed = np.empty((*scales.shape, MXFP4.itemsize), np.uint8)
        first, second = np.split(blocks.load(), 2, axis=-1)
        packed[..., 0] = scales.load()
        packed[..., 1::2] = (first & 15) | (second << 4)
        packed[..., 2::2] = (first >> 4) | (second & 240)
        return packed.reshape(experts, rows, -1)

    return Constant((experts, rows, count * MXFP4.block), MXFP4, load)


def _transposed(weight: Constant) -> Constant:
    experts, columns, rows = weight.shape
    return Constant((experts, rows, columns), weight.dtype, lambda: weight.load().swapaxes(1, 2).copy())


def _every_other_row(weight: Constant, first: int) -> Constant:
    experts, rows, *rest = weight.shape
    shape = (experts, len(range(first, rows, 2)), *rest)
    return Constant(shape, weight.dtype, lambda: weight.load()[:, first::2].copy())

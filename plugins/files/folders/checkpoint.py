"""Finds the tensors in a folder's safetensors files."""

import math
from pathlib import Path

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.mapped import MappedFile
from crosstie.plugins.files.text_files import read_object

_TYPES = {"F32": ct.f32, "F16": ct.f16, "BF16": ct.bf16}
_LENGTH_BYTES = 8
_MXFP4_PARTS = ("_proj_blocks", "_proj_scales")
# In the others, MLX may shift norms and move axes, and keeps the names.
_UNCHANGED_BY_MLX = ("llama", "qwen2", "qwen3", "phi3", "gemma3")


def read_checkpoint(folder: Path, architecture: str) -> tuple[dict[str, Constant], list[Path]]:
    """The tensors under the checkpoint's names, and its files."""
    shards = [folder / name for name in _shard_names(folder)]
    for shard in shards:
        if not shard.exists():
            raise ModelFileError(f"{shard} is missing; put all {len(shards)} shards of the model in its folder")
    return {name: tensor for shard in shards for name, tensor in _read_shard(shard, architecture).items()}, shards


def _shard_names(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    if not index.exists():
        lacking = index.name if any(folder.glob("model-*.safetensors")) else "model.safetensors"
        raise ModelFileError(f"{folder} has no {lacking}; weights are read only from safetensors and GGUF files")
    places = read_object(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ModelFileError(f"{index}: weight_map must give, for each tensor, the name of a file in the same folder")
    return sorted(set(names))


def _read_shard(path: Path, architecture: str) -> dict[str, Constant]:
    from safetensors import SafetensorError, safe_open

    file = MappedFile(path)
    try:
        # The library checks the header, and that the tensors fill the rest of the file in this order. It cannot
        # give bf16 to numpy, nor a tensor without copying it.
        with safe_open(path, "numpy") as opened:
            writer = (opened.metadata() or {}).get("format")
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]
    except (SafetensorError, OSError) as error:
        raise ModelFileError(f"{path} is truncated or damaged ({error}); download it again") from None
    if writer == "mlx" and architecture not in _UNCHANGED_BY_MLX:
        raise ModelFileError(f"{path} was rewritten by MLX; use the original {architecture} model, or a GGUF file")
    offset = _LENGTH_BYTES + int.from_bytes(file.map(0, _LENGTH_BYTES), "little")
    tensors = {}
    for name, shape, kind in entries:
        dtype = ct.u8 if kind == "U8" and name.endswith(_MXFP4_PARTS) else _TYPES.get(kind)
        if dtype is None:
            raise ModelFileError(
                f"{path}: tensor {name} has the weight type {kind}, which crosstie cannot decode; "
                f"use a folder in {', '.join(_TYPES)}, or a GGUF file"
            )
        if 0 in shape:
            raise ModelFileError(f"{path} is damaged: tensor {name} is empty")
        tensors[name] = file.tensor(name, shape or (1,), dtype, offset)
        offset += math.prod(shape) * dtype.itemsize
    return tensors

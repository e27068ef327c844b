"""Hugging Face model folders, shown as the GGUF file that llama.cpp's converter would make of them."""

from pathlib import Path

from crosstie.core.graph import Constant
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.folders.checkpoint import read_checkpoint
from crosstie.plugins.files.folders.config import read_config
from crosstie.plugins.files.folders.names import rename
from crosstie.plugins.files.folders.rope import rope_divisors
from crosstie.plugins.files.folders.settings import translate
from crosstie.plugins.files.folders.transforms import transform
from crosstie.plugins.files.metadata import Metadata


def read_folder(folder: Path) -> tuple[Metadata, dict[str, Constant], list[Path]]:
    """The metadata, the tensors, and the files that they come from."""
    config_path = folder / "config.json"
    if not config_path.exists():
        found = min(folder.glob("*.gguf"), default=None)
        remedy = f"name a file in it, such as {found}" if found else "give a .gguf file, a model folder or a hub id"
        raise ModelFileError(f"{folder} is not a model folder, as it has no config.json; {remedy}")
    architecture, config = read_config(config_path)
    if (folder / "adapter_config.json").exists():
        raise ModelFileError(f"{folder} holds a PEFT adapter, which crosstie does not apply; merge it into the weights")
    stored, shards = read_checkpoint(folder, architecture)
    layers = config.integer("num_hidden_layers", minimum=1, maximum=len(stored))
    weights = rename(stored, architecture, layers, str(folder))
    if "output.weight" not in weights and not config.flag("tie_word_embeddings", True):
        raise ModelFileError(f"{folder} lacks lm_head.weight, and its config.json does not tie the embeddings")
    blocks = 1 + max((int(name.split(".")[1]) for name in weights if name.startswith("blk.")), default=0)
    values = translate(config, architecture, layers, max(blocks - layers, 0))
    metadata = Metadata(str(folder), values, architecture)
    weights = transform(weights, metadata) | rope_divisors(config, metadata)
    return metadata, weights, [config_path, *shards]

"""Fetches a model from the Hugging Face hub, into the cache that other tools use too."""

import fnmatch
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from crosstie.core import cache
from crosstie.plugins.files.errors import ModelFileError

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*(?<!\.gguf))(:(?P<choice>[\w./-]+))?", re.ASCII)
_FOLDER_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
_PART_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_LOCATING_VARIABLES = ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")
_RECORD_VERSION = 1
_TIMEOUT_SECONDS = 10


def is_hub_id(source: str) -> bool:
    return bool(_HUB_ID.fullmatch(source))


def fetch(source: str) -> Path:
    """The folder or the GGUF file of `OWNER/NAME` or `OWNER/NAME:CHOICE`. Once it is whole, the hub is not asked."""
    key = repr((_RECORD_VERSION, source, *map(os.environ.get, _LOCATING_VARIABLES)))
    files = [Path(name) for name in json.loads(cache.lookup("hub", key) or "[]")]
    if not files or not all(file.is_file() for file in files):
        files, listed_by_hub = _download(source)
        if listed_by_hub:
            cache.store("hub", key, json.dumps(list(map(str, files))).encode())
    return files[0] if files[0].suffix == ".gguf" else files[0].parent


def _download(source: str) -> tuple[list[Path], bool]:
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    repository, _, choice = source.partition(":")
    try:
        listing = hub.model_info(repository, timeout=_TIMEOUT_SECONDS)
        names = _choose(source, [file.rfilename for file in listing.siblings or ()], choice)
        folder = hub.snapshot_download(repository, allow_patterns=names)
        return [Path(folder, name) for name in names], True
    except ModelFileError:
        raise
    except GatedRepoError:
        problem = f"{repository} is gated: accept its terms on the hub, then log in with `hf auth login`"
    except RepositoryNotFoundError:
        problem = f"{source} is neither a path nor a model on the hub; check the name, or log in if it is private"
    except Exception as error:  # The type depends on the HTTP library of the installed client.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = f"{source} is not a path, and cannot be fetched from the hub: {reason}"
    if cached := _cached_folder(repository):
        names = [str(file.relative_to(cached)) for file in cached.rglob("*") if file.is_file()]
        return [cached / name for name in _choose(source, names, choice)], False
    raise ModelFileError(problem)


def _cached_folder(repository: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return None


def _choose(source: str, names: Sequence[str], choice: str) -> list[str]:
    """The files to fetch: those of a model folder, or else the parts of one GGUF model."""
    folder = [name for name in names if "/" not in name and any(fnmatch.fnmatch(name, each) for each in _FOLDER_FILES)]
    if not choice and "config.json" in folder and any(name.endswith(".safetensors") for name in folder):
        return sorted(folder)
    models: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.endswith(".gguf") and "mmproj" not in name):
        models.setdefault(_PART_SUFFIX.sub("", name), []).append(name)
    if not models:
        wanted = "a GGUF file" if choice else "safetensors weights with a config.json, or a GGUF file"
        raise ModelFileError(f"{source} does not hold {wanted}")
    ending = re.compile(rf"(^|[-./]){re.escape(_PART_SUFFIX.sub('', choice))}$" if choice else "", re.IGNORECASE)
    matches = [parts for model, parts in models.items() if ending.search(model)]
    if len(matches) != 1:
        raise ModelFileError(
            f"{source} does not name one GGUF model; after a colon, give the end of one of {', '.join(models)}"
        )
    return matches[0]

"""Fetches a model from the Hugging Face hub, into the cache that other tools use too."""

import fnmatch
import json
import os
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import crosstie as ct
from crosstie.core import cache
from crosstie.plugins.files.errors import HeaderCutShort, ModelFileError
from crosstie.plugins.files.folders.config import read_config
from crosstie.plugins.files.gguf_header import Header, parse_header
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.weight_types import stored_type

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*(?<!\.gguf))(:(?P<choice>[\w./-]+))?", re.ASCII)
_FOLDER_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model*-of-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "adapter_config.json",
)
_PART_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
# What is published beside a model: vision towers, drafters, and the statistics that guided its quantisation.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)[-_/]|^(?!.*(q\d|f16|f32)).*imatrix", re.IGNORECASE)
_USUAL_CHOICE = "Q4_K_M"
_FIRST_HEADER_BYTES = 2**20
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
    """The files, and whether the hub confirmed that they are all."""
    from huggingface_hub import hf_hub_download, model_info

    repository, _, choice = source.partition(":")
    # The types of the client's errors depend on its HTTP library, which has changed between releases.
    try:
        listing = model_info(repository, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        if files := _already_cached(source):
            return files, False
        raise explained(source, error) from None
    names = _choose(source, [file.rfilename for file in listing.siblings or ()], choice)
    try:
        if names[0].endswith(".gguf"):
            _check_header(repository, names[0])
        else:
            read_config(Path(hf_hub_download(repository, "config.json")))
        # One at a time and on this thread, so that Ctrl-C stops it.
        return [Path(hf_hub_download(repository, name)) for name in names], True
    except ModelFileError:
        raise
    except Exception as error:
        raise explained(source, error) from None


def _check_header(repository: str, name: str) -> None:
    """Refuse an architecture or a weight type that cannot run, before the weights are fetched."""
    from huggingface_hub import try_to_load_from_cache

    if isinstance(try_to_load_from_cache(repository, name), str):
        return
    source = f"{repository}/{name}"
    header = _fetch_header(repository, name)
    for entry in header.tensors:
        stored_type(source, entry)
    metadata, known = Metadata(source, header.values), {each.name for each in ct.offered("crosstie_architectures")}
    if (architecture := metadata.text("general.architecture")) not in known:
        problem = f"is {architecture!r}, but crosstie knows only {', '.join(sorted(known))}"
        raise metadata.error("general.architecture", problem)


def _fetch_header(repository: str, name: str) -> Header:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    data, wanted = b"", _FIRST_HEADER_BYTES
    while True:
        headers = build_hf_headers() | {"Range": f"bytes={len(data)}-{wanted - 1}"}
        reply = get_session().get(hf_hub_url(repository, name), headers=headers, timeout=_TIMEOUT_SECONDS)
        hf_raise_for_status(reply)
        data = data + reply.content if reply.status_code == HTTPStatus.PARTIAL_CONTENT else reply.content
        try:
            return parse_header(data, f"{repository}/{name}")
        except HeaderCutShort:
            if len(data) != wanted:
                raise
        wanted *= 2


def explained(source: str, error: Exception) -> ModelFileError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return ModelFileError(f"{source} is gated: accept its terms on the hub, then log in with `hf auth login`")
    if isinstance(error, RepositoryNotFoundError):
        return ModelFileError(
            f"{source} is neither a path nor a model on the hub; check the name, or log in if it is private"
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return ModelFileError(
        f"{source} is not a path, and cannot be fetched from the hub; check the name and the connection ({reason})"
    )


def _already_cached(source: str) -> list[Path]:
    """What another program fetched of the model."""
    from huggingface_hub import snapshot_download

    repository, _, choice = source.partition(":")
    try:
        folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        return [folder / name for name in _choose(source, names, choice)]
    except (OSError, ValueError, ModelFileError):
        return []


def _choose(source: str, names: Sequence[str], choice: str) -> list[str]:
    """The files to fetch: those of a model folder, or else the parts of one GGUF model."""
    folder = [name for name in names if "/" not in name and any(fnmatch.fnmatch(name, each) for each in _FOLDER_FILES)]
    if not choice and "config.json" in folder and any(name.endswith(".safetensors") for name in folder):
        whole = "model.safetensors" in folder
        return sorted(name for name in folder if not (whole and ("-of-" in name or name.endswith(".index.json"))))
    models: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.endswith(".gguf")):
        if not _COMPANION.search(name) or _COMPANION.search(choice):
            models.setdefault(_PART_SUFFIX.sub("", name), []).append(name)
    if not models:
        wanted = "a GGUF file" if choice else "safetensors weights with a config.json, or a GGUF file"
        raise ModelFileError(f"{source} does not hold {wanted}")
    ending = _PART_SUFFIX.sub("", choice) or (_USUAL_CHOICE if len(models) > 1 else "")
    pattern = re.compile(rf"(^|[-./]){re.escape(ending)}$" if ending else "", re.IGNORECASE)
    matches = [ending] if ending in models else [model for model in models if pattern.search(model)]
    if len(matches) != 1:
        raise ModelFileError(
            f"{source} does not name one GGUF model; after a colon, give the end of one of {', '.join(models)}"
        )
    # A model may be published both whole and in parts.
    whole_file, parts = f"{matches[0]}.gguf", models[matches[0]]
    return [whole_file] if whole_file in parts else parts

"""Builds a tokenizer from GGUF metadata, or from the files of a model folder."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.text.pipeline import Pipeline
from crosstie.plugins.files.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from crosstie.plugins.files.text.sentence_piece import SentencePiece
from crosstie.plugins.files.text.tokenizer import Tokenizer, Vocabulary
from crosstie.plugins.files.text_files import read_object, read_text

_NORMAL, _UNKNOWN, _USER_DEFINED = 1, 2, 4
"""Kinds of token. Controls lie between the last two."""


def gguf_tokenizer(metadata: Metadata) -> Tokenizer | None:
    keys = Metadata(metadata.source, metadata, "tokenizer.ggml")
    model = keys.text("model", "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama", "gemma4"):
        raise keys.error("model", f"is {model!r}, but only gpt2, llama and gemma4 can be read; give token ids")
    tokens = keys.texts("tokens")
    kinds = keys.integers("token_type", len(tokens), _NORMAL)
    whole = {tokens[at]: at for at, kind in enumerate(kinds) if _UNKNOWN <= kind <= _USER_DEFINED and tokens[at]}
    controls = {spelling: token for spelling, token in whole.items() if kinds[token] != _USER_DEFINED}

    def token_id(role: str, default: int | None = None) -> int | None:
        key = f"{role}_token_id"
        return keys.integer(key, maximum=len(tokens) - 1) if key in keys else default

    vocabulary: Vocabulary
    stop_ids = [token_id("eot"), token_id("eom")]
    if model == "llama":
        scores, unknown = keys.numbers("scores", len(tokens)), token_id("unknown") or 0
        space_first = keys.flag("add_space_prefix", True)
        # GGUF has no key for Phi-3's markers, which swallow the white space after them. Its name stands for one.
        phi3 = re.search("phi[- ]?3", keys.text("general.name", ""), re.IGNORECASE)
        stripping = whole.keys() - {"<unk>", "<s>", "<|endoftext|>"} if phi3 else set()
        vocabulary = SentencePiece(
            tokens,
            scores,
            whole=whole,
            controls=controls,
            unknown=unknown,
            space_first=space_first,
            stripping=stripping,
        )
        bos, eos, add_bos = token_id("bos", controls.get("<s>")), token_id("eos", controls.get("</s>")), True
    elif model == "gemma4":
        description = _describe_gemma4(tokens, keys.texts("merges"), whole, controls)
        vocabulary = Pipeline(json.dumps(description, ensure_ascii=False), metadata.source)
        bos, eos, add_bos = token_id("bos"), token_id("eos"), True
        stop_ids += [whole.get("<eos>"), whole.get("<|tool_response>")]
    else:
        name = keys.text("pre", "") or "default"
        if name == "default":
            warnings.warn(
                f"{metadata.source} does not name its pre-tokenizer, so text may be cut into other tokens than the "
                "model was trained on; a file from a newer converter names it",
                stacklevel=2,
            )
        if name not in PRE_TOKENIZERS:
            raise keys.error("pre", f"is {name!r}; give token ids, or use one of {', '.join(sorted(PRE_TOKENIZERS))}")
        description = _describe_bpe(tokens, keys.texts("merges"), whole, controls, PRE_TOKENIZERS[name])
        vocabulary = Pipeline(json.dumps(description, ensure_ascii=False), metadata.source)
        bos, eos, add_bos = token_id("bos"), token_id("eos"), PRE_TOKENIZERS[name].add_bos
    return Tokenizer(
        metadata.source,
        vocabulary,
        bos_id=bos,
        eos_id=eos,
        stop_ids=[token for token in stop_ids if token is not None],
        add_bos=keys.flag("add_bos_token", add_bos),
        chat_template=keys.text("tokenizer.chat_template", ""),
    )


def _describe_bpe(
    tokens: Sequence[str],
    merges: Sequence[str],
    whole: Mapping[str, int],
    controls: Mapping[str, int],
    pre: PreTokenizer,
) -> dict[str, Any]:
    """The tokenizer.json that the metadata was made from."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(whole, controls),
        "normalizer": {"type": "NFC"} if pre.composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": pre.whole_words,
            "vocab": dict(zip(tokens, range(len(tokens)), strict=True)),
            "merges": merges,
        },
    }


def _describe_gemma4(
    tokens: Sequence[str], merges: Sequence[str], whole: Mapping[str, int], controls: Mapping[str, int]
) -> dict[str, Any]:
    """BPE over characters, in SentencePiece's spelling."""
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(whole, controls),
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }


def _added_tokens(whole: Mapping[str, int], controls: Mapping[str, int]) -> list[dict[str, Any]]:
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": token, "content": text, "special": text in controls, **exact} for text, token in whole.items()]


def folder_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        if any((folder / name).exists() for name in ("tokenizer.model", "vocab.json", "tokenizer_config.json")):
            raise ModelFileError(f"{path} is missing; save the tokenizer again with transformers, or give token ids")
        return None
    vocabulary = Pipeline(read_text(path), str(folder))
    settings_path = folder / "tokenizer_config.json"
    settings = Metadata(
        str(settings_path), read_object(folder / "special_tokens_map.json") | read_object(settings_path)
    )

    def token_id(key: str) -> int | None:
        spelling = (
            settings.section(key).text("content") if isinstance(settings.get(key), dict) else settings.text(key, "")
        )
        return vocabulary.find(spelling) if spelling else None

    stop_ids: list[int] = []
    for name in ("generation_config.json", "config.json"):
        config = Metadata(str(folder / name), read_object(folder / name))
        for section in (config, config.section("text_config")):
            stop_ids += section.integers("eos_token_id") if "eos_token_id" in section else ()
    bos = token_id("bos_token")
    return Tokenizer(
        str(folder),
        vocabulary,
        bos_id=bos,
        eos_id=token_id("eos_token"),
        stop_ids=stop_ids,
        add_bos=settings.flag("add_bos_token", vocabulary.leading_tokens()[:1] == [bos]),
        chat_template=_folder_template(folder, settings),
    )


def _folder_template(folder: Path, settings: Metadata) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    named = settings.get("chat_template")
    if isinstance(named, list):
        defaults = [each for each in named if isinstance(each, dict) and each.get("name") == "default"]
        return Metadata(settings.source, defaults[0]).text("template") if defaults else ""
    return settings.text("chat_template", "")

"""Small vocabularies, and tiny models that can chat (in gibberish)."""

import json

import gguf
import numpy as np

from tests.support.checkpoints import write_folder

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS, EOS = 1, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MERGES = ["h e", "Ġ t", "Ġt he", "l l", "he ll", "hell o", "1 2", "ç ¯"]


def byte_level_tokens():
    """The controls, each byte in GPT-2's spelling, then what the merges make."""
    others = iter(range(256, 512))
    spelt = [chr(byte if chr(byte).isprintable() and byte != 32 else next(others)) for byte in range(256)]
    return [*CONTROLS, *spelt, *(merge.replace(" ", "") for merge in _MERGES)]


def byte_level_keys(**changes):
    """GGUF metadata for that vocabulary. A change is to a key under `tokenizer.ggml`, or to `chat_template`."""
    tokens, template = byte_level_tokens(), changes.pop("chat_template", CHAT_TEMPLATE)
    keys = {
        **{"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": _MERGES},
        **{"token_type": [3 if token in CONTROLS else 1 for token in tokens], "bos_token_id": BOS, "eos_token_id": EOS},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()} | {
        "tokenizer.chat_template": template
    }


def write_gguf(path, keys, tensors=(), **writer_options):
    """A value of None is left out. A tensor is an array, or the bytes of its blocks with their type."""
    keys = {"general.architecture": "llama"} | keys
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **writer_options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        data, kind = (tensor, None) if isinstance(tensor, np.ndarray) else tensor
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_tokenizer(folder, **settings):
    """The same vocabulary as the files of a model folder."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": text, "special": True, **flags} for at, text in enumerate(CONTROLS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {text: at for at, text in enumerate(byte_level_tokens())}, "merges": _MERGES},
    }
    usual = {"bos_token": CONTROLS[BOS], "eos_token": {"content": CONTROLS[EOS]}, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder


def write_chat_model(folder, case="llama"):
    return write_tokenizer(write_folder(folder, case))

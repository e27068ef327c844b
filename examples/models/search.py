"""Search the lines of a text file by meaning, with MiniLM's sentence embeddings.

It needs crosstie's `onnx` extra.

usage: search.py FILE QUERY [DEVICE]
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from crosstie.plugins.onnx import InferenceSession

MODEL = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256
BATCH = 16

if len(sys.argv) not in (3, 4):
    sys.exit(__doc__)
file, query, *device = sys.argv[1:]
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
session = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), *device)


def embed(texts):
    """One unit vector for each text: the mean of its tokens' vectors."""
    tokens = [tokenizer.encode(text).ids for text in texts]
    ids = np.zeros((len(texts), min(max(map(len, tokens)), LONGEST)), np.int64)
    for row, each in zip(ids, tokens, strict=True):
        row[: len(each)] = each[:LONGEST]
    ids = ids[:, : (ids != 0).sum(1).max()]
    mask = (ids != 0).astype(np.int64)
    (vectors,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    sums = (vectors * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


# In order of length, so that a batch needs little padding.
lines = sorted(filter(str.strip, Path(file).read_text(encoding="utf-8-sig").splitlines()), key=len)
if not lines:
    sys.exit(f"{file} has no lines to search")
scores = np.concatenate([embed(lines[at : at + BATCH]) for at in range(0, len(lines), BATCH)]) @ embed([query])[0]
for at in np.argsort(-scores)[:5]:
    print(f"{scores[at]:.2f}  {lines[at]}")

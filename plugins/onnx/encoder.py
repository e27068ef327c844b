"""Sentence embeddings from an ONNX encoder and the files that are published with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.plugins.files import Metadata, PromptError, PromptTooLong
from crosstie.plugins.files.text.pipeline import Pipeline
from crosstie.plugins.files.text_files import read_object, read_text
from crosstie.plugins.onnx import hub
from crosstie.plugins.onnx.errors import InvalidModel, supported
from crosstie.plugins.onnx.session import InferenceSession

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_POOLINGS = {
    "pooling_mode_mean_tokens": slice(None),
    "pooling_mode_cls_token": slice(1),
    "pooling_mode_lasttoken": slice(-1, None),
}
_POOLED_OUTPUT = "sentence_embedding"
_USUAL_LONGEST = 512
_LENGTHS_APART = 16
"""Inputs are padded to a multiple of this, so that few lengths are planned. The mask lets any encoder take that."""


class Encoder:
    """`source` is as for the commands, and `options` are those of `InferenceSession`. Threads may share it."""

    def __init__(self, source: str, **options: Any) -> None:
        self.name, self._session = source, InferenceSession(hub.locate(source), padding=False, **options)
        self._types = {each.name: each.type[len("tensor(") : -1] for each in self._session.get_inputs()}
        if not {"input_ids", "attention_mask"} <= self._types.keys() <= set(_INPUTS):
            raise InvalidModel(f"{source} is no text encoder: its inputs are {list(self._types)}, not {list(_INPUTS)}")
        if (described := hub.companion(source, "tokenizer.json")) is None:
            raise InvalidModel(f"{source} has no tokenizer.json beside it, or in the folder above")
        self._tokenizer = Pipeline(read_text(described), source)
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = _POOLED_OUTPUT if _POOLED_OUTPUT in outputs else outputs[0]
        supported(
            self._output == _POOLED_OUTPUT or not hub.companion(source, "2_Dense/config.json"),
            f"the dense layer that follows the pooling of {source}, and is not in the ONNX file,",
        )
        modes = [
            name for name, on in _settings(source, "1_Pooling/config.json").items() if on is True and "mode" in name
        ]
        supported(
            len(modes) < 2 and set(modes) <= _POOLINGS.keys(), f"the pooling of {source}, {' with '.join(modes)},"
        )
        self._pooled = _POOLINGS[modes[0]] if modes else slice(None)
        self.longest = _settings(source, "config.json").integer("max_position_embeddings", _USUAL_LONGEST)
        # RoBERTa counts two positions that no token has.
        self.longest = int(
            min(self.longest, _settings(source, "tokenizer_config.json").number("model_max_length", self.longest))
        )

    def tokens(self, text: str | Sequence[int]) -> Sequence[int]:
        ids = self._tokenizer.encode_whole(text) if isinstance(text, str) else text
        if len(ids) > self.longest:
            raise PromptTooLong(f"an input has {len(ids):,} tokens, and the model reads {self.longest:,}")
        if not text or not all(0 <= token < self._tokenizer.size for token in ids):
            raise PromptError(f"an input is empty, or has a token outside 0 to {self._tokenizer.size - 1}")
        return ids

    def embed(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """A vector of length 1."""
        arrays = np.zeros((len(_INPUTS), 1, min(len(ids) + -len(ids) % _LENGTHS_APART, self.longest)), np.int64)
        arrays[0, 0, : len(ids)], arrays[1, 0, : len(ids)] = ids, 1
        feed = {
            name: array.astype(self._types[name])
            for name, array in zip(_INPUTS, arrays, strict=True)
            if name in self._types
        }
        found = self._session.run([self._output], feed)[0][0].astype(np.float32)
        vector: NDArray[np.float32] = found if found.ndim == 1 else found[: len(ids)][self._pooled].mean(0)
        return vector / np.linalg.norm(vector)


def _settings(source: str, name: str) -> Metadata:
    file = hub.companion(source, name)
    return Metadata(str(file), read_object(file) if file else {})

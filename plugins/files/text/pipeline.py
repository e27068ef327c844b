"""A vocabulary in the format of tokenizer.json, run by the tokenizers library."""

from typing import Any

from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.text.sentence_piece import piece_bytes

# Byte-level vocabularies spell a printable byte as itself, and the others with the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}
_SPACE = "Ġ"


class Pipeline:
    def __init__(self, description: str, source: str) -> None:
        try:
            self._tokenizer, self._added = _load(description)
        except Exception as error:  # The library has no error type of its own.
            raise ModelFileError(f"the tokenizer of {source} is damaged: {error}") from None
        self.size: int = max(self._tokenizer.get_vocab_size(), max(self._added, default=-1) + 1)
        self.controls = {token.content: number for number, token in self._added.items() if token.special}
        space = self._tokenizer.token_to_id(_SPACE)
        self._byte_level = space is not None and self._tokenizer.decode([space]) == " "

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_whole(self, text: str) -> list[int]:
        """With the tokens that the description puts around a text, as an encoder needs them."""
        return list(self._tokenizer.encode(text, add_special_tokens=True).ids)

    def spelling(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if not self._byte_level:
            return piece_bytes(spelling)
        if token in self._added or not _BYTE_OF.keys() >= set(spelling):
            return spelling.encode()
        return bytes(map(_BYTE_OF.__getitem__, spelling))

    def find(self, spelling: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(spelling)
        return token

    def leading_tokens(self) -> list[int]:
        """What the description's own post-processor adds to any text."""
        return self.encode_whole("")


def _load(description: str) -> tuple[Any, dict[int, Any]]:
    """What encodes, and the tokens that it finds whole."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_str(description)
    # Version 1 changed the interface, and transformers may hold an environment below it.
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer, tokenizer.get_added_tokens_decoder()
    tokenizer.truncation = tokenizer.padding = None
    compiled = tokenizer.compile()
    return compiled, compiled.added_tokens

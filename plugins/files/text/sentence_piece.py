"""SentencePiece's BPE, which GGUF stores as pieces with scores and no list of merges."""

import heapq
import re
import string
from collections.abc import Collection, Mapping, Sequence

_SPACE = "▁"
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def piece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()


class SentencePiece:
    """`whole` are the tokens, controls among them, that are found in a text before it is merged.

    Those in `stripping` take the white space after them with them.
    """

    def __init__(
        self,
        pieces: Sequence[str],
        scores: Sequence[float],
        *,
        whole: Mapping[str, int],
        controls: Mapping[str, int],
        unknown: int,
        space_first: bool,
        stripping: Collection[str] = (),
    ) -> None:
        self.size, self.controls = len(pieces), controls
        self._pieces, self._scores, self._whole = pieces, scores, whole
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece not in controls}
        self._stripping = stripping
        self._byte_ids = [self._ids.get(f"<0x{byte:02X}>", unknown) for byte in range(256)]
        self._prefix = " " * space_first
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        self._whole_pattern = re.compile(f"({longest_first or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        tokens, parts = [], self._whole_pattern.split(text)
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append(self._whole[part])
                if part in self._stripping:
                    parts[index + 1] = parts[index + 1].lstrip(string.whitespace)
            elif part:
                for piece in self._merge((self._prefix + part).replace(" ", _SPACE)):
                    known = piece in self._ids
                    tokens += [self._ids[piece]] if known else [self._byte_ids[byte] for byte in piece.encode()]
        return tokens

    def spelling(self, token: int) -> str:
        return self._pieces[token]

    def token_bytes(self, token: int) -> bytes:
        return piece_bytes(self._pieces[token])

    def _merge(self, text: str) -> list[str]:
        """Join neighbours, those that make the best-scoring piece first, until none make a piece."""
        end_of = {start: start + 1 for start in range(len(text))}
        start_of = {end: start for start, end in end_of.items()}
        offers: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in start_of and middle in end_of:
                start, end = start_of[middle], end_of[middle]
                if (token := self._ids.get(text[start:end])) is not None:
                    heapq.heappush(offers, (-self._scores[token], start, middle, end))

        for middle in range(len(text)):
            offer(middle)
        while offers:
            _, start, middle, end = heapq.heappop(offers)
            if end_of.get(start) == middle and end_of.get(middle) == end:
                del end_of[middle], start_of[middle]
                end_of[start], start_of[end] = end, start
                offer(start)
                offer(end)
        return [text[start:end] for start, end in end_of.items()]

"""Grammars that a reply must follow. llguidance works out which tokens may come next."""

import copy
import json
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from crosstie.plugins.files import Tokenizer
from crosstie.plugins.generation.errors import GenerationError

MAX_LENGTH = 2**18
_NOT_TEXT = b"\xff"
"""How llguidance marks a token that no text matches."""
# Free whitespace would let a weak model write nothing else.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

_prepared: WeakKeyDictionary[Tokenizer, dict[frozenset[str], Any]] = WeakKeyDictionary()
_preparing = threading.Lock()


class _Vocabulary:
    """A tokenizer as llguidance reads one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, spelt: frozenset[str]) -> None:
        spelling = tokenizer.speller(spelt)
        self.tokens = [spelling(token) or _NOT_TEXT + b"<[%d]>" % token for token in range(tokenizer.size)]
        self.eos_token_id, self._tokenizer = min(tokenizer.stop_ids), tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_piece(text)


def _library() -> Any:
    try:
        import llguidance
    except ImportError:
        raise GenerationError("a grammar needs llguidance; install crosstie's [serve] extra") from None
    return llguidance


def _vocabulary(tokenizer: Tokenizer, spelt: frozenset[str]) -> Any:
    if not tokenizer.stop_ids:
        raise GenerationError("the model has no token that ends a reply, so it cannot follow a grammar")
    with _preparing:
        known, library = _prepared.setdefault(tokenizer, {}), _library()
        if spelt not in known:
            # A copy, or the entry would keep its own key alive.
            wrapper = library.TokenizerWrapper(_Vocabulary(copy.copy(tokenizer), spelt))
            known[spelt] = library.LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))
        return known[spelt]


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule that matches JSON of this schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def problem_with_schema(schema: Mapping[str, Any]) -> str:
    """Why a JSON Schema cannot be enforced. Empty if it can."""
    return _first_line(_library().LLMatcher.validate_grammar(f"start: {json_rule(schema)}"))


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]


class Grammar:
    """A grammar in llguidance's form of Lark, compiled for a tokenizer. Any thread may make one, and requests share it.

    The control tokens in `spelt` count as their spelling. A reply holds no others.
    """

    def __init__(self, tokenizer: Tokenizer, lark: str, spelt: Collection[str] = ()) -> None:
        if len(lark) > MAX_LENGTH:
            raise GenerationError(f"the grammar has {len(lark):,} characters, and the limit is {MAX_LENGTH:,}")
        self.spelt = frozenset(spelt)
        self._matcher = _library().LLMatcher(_vocabulary(tokenizer, self.spelt), lark, log_level=0)
        self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GenerationError(f"the schema or grammar cannot be enforced: {_first_line(self._matcher.get_error())}")

    @classmethod
    def json(cls, tokenizer: Tokenizer, schema: Mapping[str, Any] | None = None) -> "Grammar":
        """JSON that follows a JSON Schema, or else any object."""
        return cls(tokenizer, f"start: {json_rule({'type': 'object'} if schema is None else schema)}")

    def start(self) -> "Progress":
        return Progress(self._matcher.deep_copy())


class Progress:
    """How far one reply has come in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    @property
    def error(self) -> str:
        return _first_line(self._matcher.get_error())

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self, drafts: Sequence[int]) -> list[NDArray[np.bool_]]:
        """The tokens that may come next, and after each draft, as far as the drafts follow the grammar."""
        matcher, found = self._matcher.deep_copy() if drafts else self._matcher, []
        for draft in (*drafts, None):
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            found.append(np.unpackbits(bits, bitorder="little").view(bool))
            if draft is None or draft >= len(found[-1]) or not found[-1][draft]:
                break
            matcher.consume_token(draft)
        return found

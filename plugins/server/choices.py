"""One choice of a reply in OpenAI's shapes, built up from the pieces that the worker delivers."""

import itertools
import json
import secrets
from abc import ABC, abstractmethod
from typing import Any

from crosstie.plugins.chat import Part, Reasoning, ReplyParser, ToolCall
from crosstie.plugins.files import Tokenizer
from crosstie.plugins.generation import Logprobs
from crosstie.plugins.server.worker import Piece

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Choice(ABC):
    def __init__(self, index: int, tokenizer: Tokenizer, reports: bool) -> None:
        self.index, self._tokenizer, self._reports = index, tokenizer, reports
        self._logprobs: list[Logprobs] = []
        self._streamed = 0
        """How many of them have gone out in a chunk."""
        self.last: Piece | None = None

    def opening(self) -> list[Json]:
        return []

    def take(self, piece: Piece) -> list[Json]:
        """The choices of the chunks that a stream sends for it."""
        self.last = piece
        self._logprobs += [each for each in piece.logprobs if not self._ends_the_reply(each, piece)]
        chunks = [self._shaped(delta, None) for delta in self._deltas(piece)]
        chunks += [self._shaped(self._no_delta(), self._finish())] if piece.finish else []
        if chunks and self._reports and self._streamed < len(self._logprobs):
            chunks[0]["logprobs"], self._streamed = self._listed(self._streamed), len(self._logprobs)
        return chunks

    def whole(self) -> Json:
        return self._shaped(self._content(), self._finish()) | {"logprobs": self._listed(0) if self._reports else None}

    def _ends_the_reply(self, entry: Logprobs, piece: Piece) -> bool:
        return piece.finish == "stop" and entry is piece.logprobs[-1] and entry.token in self._tokenizer.stop_ids

    def _shaped(self, content: Json, finish: str | None) -> Json:
        return {"index": self.index, **content, "logprobs": None, "finish_reason": finish}

    def _finish(self) -> str | None:
        return self.last.finish if self.last else None

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer.spelt_bytes(token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(spelling),
        }

    @abstractmethod
    def _deltas(self, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _no_delta(self) -> Json: ...

    @abstractmethod
    def _content(self) -> Json: ...

    @abstractmethod
    def _listed(self, start: int) -> Json:
        """The log probabilities from this token on."""


class TextChoice(Choice):
    _text = ""

    def _deltas(self, piece: Piece) -> list[Json]:
        self._text += piece.text
        return [{"text": piece.text}] if piece.text else []

    def _no_delta(self) -> Json:
        return {"text": ""}

    def _content(self) -> Json:
        return {"text": self._text}

    def _listed(self, start: int) -> Json:
        chosen = [self._token(each.token, each.logprob) for each in self._logprobs]
        best = ([self._token(*pair) for pair in reversed(each.best)] for each in self._logprobs[start:])
        offsets = list(itertools.accumulate((len(each["token"]) for each in chosen), initial=0))
        return {
            "tokens": [each["token"] for each in chosen[start:]],
            "token_logprobs": [each["logprob"] for each in chosen[start:]],
            "top_logprobs": [{each["token"]: each["logprob"] for each in row} for row in best],
            "text_offset": offsets[start:-1],
        }


class ChatChoice(Choice):
    def __init__(self, index: int, tokenizer: Tokenizer, reports: bool, parser: ReplyParser) -> None:
        super().__init__(index, tokenizer, reports)
        self._parser, self._texts, self._calls = parser, {"content": "", "reasoning_content": ""}, list[Json]()

    def opening(self) -> list[Json]:
        return [self._shaped({"delta": {"role": "assistant", "content": ""}}, None)]

    def _deltas(self, piece: Piece) -> list[Json]:
        return [{"delta": self._delta(part)} for part in self._parser.push(piece.text, last=bool(piece.finish))]

    def _delta(self, part: Part) -> Json:
        if not isinstance(part, ToolCall):
            key = "reasoning_content" if isinstance(part, Reasoning) else "content"
            self._texts[key] += part
            return {key: part}
        function = {"name": part.name, "arguments": json.dumps(part.arguments)}
        # Nine letters and digits, which Mistral's templates insist on.
        self._calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
        return {"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]}

    def _no_delta(self) -> Json:
        return {"delta": {}}

    def _finish(self) -> str | None:
        finish = super()._finish()
        return "tool_calls" if finish == "stop" and self._calls else finish

    def _content(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self._calls else ""}
        return {
            "message": message
            | {key: value for key, value in (*self._texts.items(), ("tool_calls", self._calls)) if value}
        }

    def _listed(self, start: int) -> Json:
        return {"content": [self._entry(each) for each in self._logprobs[start:]], "refusal": None}

    def _entry(self, entry: Logprobs) -> Json:
        return self._token(entry.token, entry.logprob) | {"top_logprobs": [self._token(*pair) for pair in entry.best]}

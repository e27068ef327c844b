"""A job's text in the shapes of OpenAI's replies, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.schemas import Chat
from crosstie.plugins.server.worker import Job, Piece


class Reply:
    def __init__(self, job: Job, model: str) -> None:
        self._job, self._chat = job, isinstance(job.asked, Chat)
        identifier = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._heading = {"id": identifier, "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        pieces = [piece async for piece in self._job.pieces()]
        text = "".join(piece.text for piece in pieces)
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [_choice(content, pieces[-1].finish)]
        return self._heading | {"object": kind, "choices": choices, "usage": self._usage(pieces[-1])}

    async def events(self) -> AsyncIterator[str]:
        async for event in self._events():
            yield event
            # Let the loop notice a broken connection, or it would log each further write to it.
            await asyncio.sleep(0)

    async def _events(self) -> AsyncIterator[str]:
        try:
            if self._chat:
                yield self._chunk([_choice({"delta": {"role": "assistant", "content": ""}})])
            async for piece in self._job.pieces():
                if piece.text:
                    yield self._chunk([_choice(self._delta(piece.text))])
            yield self._chunk([_choice(self._delta(""), piece.finish)])
            if self._job.asked.stream_options.include_usage:
                yield self._chunk([], self._usage(piece))
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield _event(error.body())

    def _delta(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}} if self._chat else {"text": text}

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> str:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        counted = {"usage": usage} if self._job.asked.stream_options.include_usage else {}
        return _event(self._heading | {"object": kind, "choices": choices} | counted)

    def _usage(self, last: Piece) -> dict[str, Any]:
        prompt_tokens = len(self._job.prompt_ids)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": last.tokens,
            "total_tokens": prompt_tokens + last.tokens,
            "prompt_tokens_details": {"cached_tokens": last.reused_tokens},
        }


def _choice(content: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

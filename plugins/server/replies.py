"""A job's reply in OpenAI's shapes, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence

from crosstie.plugins.server.choices import ChatChoice, Choice, Json
from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.worker import Job


class Reply:
    def __init__(self, job: Job, choices: Sequence[Choice], model: str, counts_in_stream: bool) -> None:
        self._job, self._choices, self._counts_in_stream = job, choices, counts_in_stream
        self._chat = isinstance(choices[0], ChatChoice)
        identifier = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._heading = {"id": identifier, "created": int(time.time()), "model": model}

    async def whole(self) -> str:
        pieces = [piece async for piece in self._job.pieces()]

        def written() -> str:
            for piece in pieces:
                self._choices[piece.choice].take(piece)
            kind = "chat.completion" if self._chat else "text_completion"
            choices = [each.whole() for each in self._choices]
            return _json(self._heading | {"object": kind, "choices": choices, "usage": self.usage()})

        # With log probabilities it may be megabytes, which the streams of others must not wait for.
        return await asyncio.to_thread(written)

    async def events(self) -> AsyncIterator[str]:
        async for event in self._events():
            yield event
            # Let the loop notice a broken connection, or it would log each further write to it.
            await asyncio.sleep(0)

    async def _events(self) -> AsyncIterator[str]:
        try:
            for opening in (each for choice in self._choices for each in choice.opening()):
                yield self._chunk([opening])
            async for piece in self._job.pieces():
                for choice in self._choices[piece.choice].take(piece):
                    yield self._chunk([choice])
            if self._counts_in_stream:
                yield self._chunk([], self.usage())
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield _event(error.body())

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> str:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        counted = {"usage": usage} if self._counts_in_stream else {}
        return _event(self._heading | {"object": kind, "choices": choices} | counted)

    def usage(self) -> Json:
        lasts = [choice.last for choice in self._choices if choice.last]
        prompt_tokens, tokens = len(self._job.prompt_ids), sum(last.tokens for last in lasts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": lasts[0].reused_tokens if lasts else 0},
        }


def _json(data: Json) -> str:
    return json.dumps(data, separators=(",", ":"))


def _event(data: Json) -> str:
    return f"data: {_json(data)}\n\n"

"""`/v1/embeddings`."""

from __future__ import annotations

import asyncio
import base64
import functools
import json
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response

from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.generating import prepared
from crosstie.plugins.server.schemas import Embedding
from crosstie.plugins.server.settings import Settings, read

if TYPE_CHECKING:
    from crosstie.plugins.onnx.encoder import Encoder


class EmbeddingRoute:
    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        self._encoder, self._settings = encoder, settings
        self._turn, self._open = asyncio.Lock(), 0

    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/embeddings")(self.embeddings)

    async def embeddings(self, request: Request) -> Response:
        asked = await read(request, Embedding, self._settings)
        if self._open > self._settings.queue:
            raise ApiError(429, "queue_full", "the queue is full; try again shortly")
        self._open += 1
        try:
            return await self._answer(request, asked)
        finally:
            self._open -= 1

    async def _answer(self, request: Request, asked: Embedding) -> Response:
        inputs, items = await prepared("input", lambda: [self._encoder.tokens(each) for each in asked.input]), []
        for index, ids in enumerate(inputs):
            if await request.is_disconnected():
                raise ApiError(499, "cancelled", "the client has gone")
            async with self._turn:
                vector = await prepared("input", functools.partial(self._encoder.embed, ids))
            if asked.dimensions not in (None, len(vector)):
                raise ApiError(
                    400, "unsupported_value", f"this model's vectors have {len(vector)} dimensions", "dimensions"
                )
            written = (
                base64.b64encode(vector.astype("<f4").tobytes()).decode()
                if asked.encoding_format == "base64"
                else vector.tolist()
            )
            items.append(json.dumps({"object": "embedding", "index": index, "embedding": written}))
        count = sum(map(len, inputs))
        usage = {"prompt_tokens": count, "total_tokens": count}
        request.state.usage = lambda: usage
        heading = json.dumps({"object": "list", "model": self._encoder.name, "usage": usage})
        # Item by item, since one call for them all would hold up other threads.
        return Response(f'{heading[:-1]}, "data": [{", ".join(items)}]}}', media_type="application/json")

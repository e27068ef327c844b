"""The routes, and the checks that a request passes before it costs any work."""

import asyncio
import hmac
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import crosstie as ct
from crosstie.plugins.files import PromptTooLong
from crosstie.plugins.generation import ContextExceeded
from crosstie.plugins.server import metrics
from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.replies import Reply
from crosstie.plugins.server.schemas import Chat, Completion, Generation, parse
from crosstie.plugins.server.worker import Job, Worker

_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = None
    queue: int = 64
    max_body: int = 2**20


def make_app(worker: Worker, settings: Settings) -> FastAPI:
    routes = _Routes(worker, settings)
    guarded = APIRouter(dependencies=[Depends(routes.authorise)])
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.completion)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)
    guarded.get("/metrics")(routes.metrics)
    app = FastAPI(openapi_url=None)
    app.get("/health")(routes.health)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.error)
    return app


class _Routes:
    def __init__(self, worker: Worker, settings: Settings) -> None:
        assert worker.engine.tokenizer is not None
        self._worker, self._settings, self._tokenizer = worker, settings, worker.engine.tokenizer
        self._model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "crosstie"}
        self._context = worker.engine.context
        self._watchers: set[asyncio.Task[None]] = set()

    async def authorise(self, request: Request) -> None:
        if self._settings.api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.strip().encode("latin-1"), self._settings.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "invalid_api_key", "send this server's API key as `Authorization: Bearer KEY`")
        # Any page that the user has open in a browser can post to loopback.
        elif "origin" in request.headers and not _LOCAL_ORIGIN.fullmatch(request.headers["origin"]):
            raise ApiError(403, "foreign_origin", "a server without --api-key does not answer pages of other sites")

    async def health(self) -> dict[str, str]:
        if self._worker.failure:
            raise ApiError(503, "unavailable", self._worker.failure)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(self._worker.metrics.render(), media_type=metrics.CONTENT_TYPE)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._model]}

    async def model(self, name: str) -> dict[str, Any]:
        if name != self._settings.name:
            raise ApiError(404, "model_not_found", f"this server has only {self._settings.name}", "model")
        return self._model

    async def chat(self, request: Request) -> Response:
        asked = parse(Chat, await self._body(request))
        messages = [message.for_template() for message in asked.messages]
        variables = asked.chat_template_kwargs
        return await self._reply(
            request, asked, "messages", lambda: self._tokenizer.encode_chat(messages, self._context, **variables)
        )

    async def completion(self, request: Request) -> Response:
        asked = parse(Completion, await self._body(request))
        text = asked.prompt
        return await self._reply(
            request,
            asked,
            "prompt",
            lambda: self._tokenizer.encode(text, self._context) if isinstance(text, str) else text,
        )

    async def error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            code = "unknown_url" if error.status_code == 404 else "invalid_request"
            error = ApiError(error.status_code, code, f"{request.method} {request.url.path[:200]}: {error.detail}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "cancelled", "the client has gone")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "failed", "the server failed; see its log")
        self._worker.metrics.errors[error.code] += 1
        return error.response()

    async def _body(self, request: Request) -> bytes:
        body, size = bytearray(), int(request.headers.get("content-length", 0))
        chunks = aiter(request.stream())
        while max(size, len(body)) <= self._settings.max_body:
            chunk = await anext(chunks, None)
            if chunk is None:
                return bytes(body)
            body += chunk
        raise ApiError(413, "body_too_large", f"the body is over the limit of {self._settings.max_body:,} bytes")

    async def _reply(
        self, request: Request, asked: Generation, param: str, encode: Callable[[], list[int]]
    ) -> Response:
        self._worker.require_room()
        job = self._worker.submit(await asyncio.to_thread(self._prompt, encode, param), asked)
        watcher = asyncio.create_task(self._cancel_on_disconnect(request, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        reply = Reply(job, self._settings.name)
        if asked.stream:
            return StreamingResponse(
                reply.events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
            )
        return JSONResponse(await reply.whole())

    def _prompt(self, encode: Callable[[], list[int]], param: str) -> list[int]:
        try:
            prompt_ids = encode()
            self._worker.engine.validate(prompt_ids)
        except ct.Error as error:
            code = "context_length_exceeded" if isinstance(error, ContextExceeded | PromptTooLong) else "invalid_value"
            raise ApiError(400, code, str(error), param) from None
        return prompt_ids

    async def _cancel_on_disconnect(self, request: Request, job: Job) -> None:
        # After the body, the only message is a disconnect, which also comes when the response is complete.
        await request.receive()
        self._worker.cancel(job)

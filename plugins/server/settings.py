"""A server's settings, and the limits that a request's body must keep."""

import asyncio
from dataclasses import dataclass

from fastapi import Request

from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.fields import Schema, parse


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = None
    queue: int = 64
    max_body: int = 2**20
    allow_origins: tuple[str, ...] = ()
    request_seconds: float = 10.0
    """How long a client may take to send a request."""


async def read(request: Request, schema: type[Schema], settings: Settings) -> Schema:
    try:
        async with asyncio.timeout(settings.request_seconds):
            body = await _body(request, settings.max_body)
    except TimeoutError:
        raise ApiError(408, "timeout", f"the body did not arrive within {settings.request_seconds:g} s") from None
    return await asyncio.to_thread(parse, schema, body)


async def _body(request: Request, limit: int) -> bytes:
    body, size = bytearray(), int(request.headers.get("content-length", 0))
    chunks = aiter(request.stream())
    while max(size, len(body)) <= limit:
        chunk = await anext(chunks, None)
        if chunk is None:
            return bytes(body)
        body += chunk
    raise ApiError(413, "body_too_large", f"the body is over the limit of {limit:,} bytes")

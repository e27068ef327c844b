"""The application: who may call it, its errors, its log, and the routes that every model has."""

import hmac
import logging
import re
import time
from collections.abc import Sequence
from typing import Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.metrics import Metrics
from crosstie.plugins.server.settings import Settings as Settings
from crosstie.plugins.server.worker import Worker

_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")

_log = logging.getLogger(__name__)


class Routes(Protocol):
    def add_to(self, router: APIRouter) -> None: ...


def make_app(
    offered: Sequence[Routes], names: Sequence[str], worker: Worker | None, metrics: Metrics, settings: Settings
) -> ASGIApp:
    common = _Common(names, worker, metrics, settings)
    guarded = APIRouter(dependencies=[Depends(common.authorise)])
    for routes in (*offered, common):
        routes.add_to(guarded)
    app = FastAPI(openapi_url=None)
    app.get("/health")(common.health)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, common.error)
    if not settings.allow_origins:
        return _Logged(app)
    return _Logged(CORSMiddleware(app, settings.allow_origins, allow_methods=("GET", "POST"), allow_headers=("*",)))


class _Logged:
    """Logs one line for each request, when its response has ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, state = time.monotonic(), 499, scope.setdefault("state", {})

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            usage = state["usage"]() if "usage" in state else {}
            counts = "".join(
                f", {usage[f'{kind}_tokens']} {kind} tokens"
                for kind in ("prompt", "completion")
                if f"{kind}_tokens" in usage
            )
            path = scope["path"][:200].encode("unicode_escape").decode()
            _log.info("%s %s %d in %.2f s%s", scope.get("method"), path, status, time.monotonic() - start, counts)


class _Common:
    def __init__(self, names: Sequence[str], worker: Worker | None, metrics: Metrics, settings: Settings) -> None:
        self._worker, self._metrics, self._settings = worker, metrics, settings
        self._models = {
            name: {"id": name, "object": "model", "created": int(time.time()), "owned_by": "crosstie"} for name in names
        }

    def add_to(self, router: APIRouter) -> None:
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name:path}")(self.model)
        router.get("/metrics")(self.metrics)

    async def authorise(self, request: Request) -> None:
        origin = request.headers.get("origin")
        if self._settings.api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.strip().encode("latin-1"), self._settings.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "invalid_api_key", "send this server's API key as `Authorization: Bearer KEY`")
        # Any page that the user has open in a browser can post to loopback.
        elif (
            origin is not None
            and not _LOCAL_ORIGIN.fullmatch(origin)
            and {origin, "*"}.isdisjoint(self._settings.allow_origins)
        ):
            raise ApiError(
                403, "foreign_origin", "pages of other sites are answered only with --allow-origin or --api-key"
            )

    async def health(self) -> dict[str, str]:
        if self._worker and self._worker.failure:
            raise ApiError(503, "unavailable", self._worker.failure)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": list(self._models.values())}

    async def model(self, name: str) -> dict[str, Any]:
        if name not in self._models:
            raise ApiError(404, "model_not_found", f"this server has only {' and '.join(self._models)}", "model")
        return self._models[name]

    async def error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            code = "unknown_url" if error.status_code == 404 else "invalid_request"
            error = ApiError(error.status_code, code, f"{request.method} {request.url.path[:200]}: {error.detail}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "cancelled", "the client has gone")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "failed", "the server failed; see its log")
        self._metrics.errors.labels(error.code).inc()
        return error.response()

"""Runs the application and its worker under uvicorn."""

from __future__ import annotations

import asyncio
import socket
import time
from typing import TYPE_CHECKING, Any

import uvicorn

from crosstie.plugins.generation import Engine
from crosstie.plugins.server.app import Routes, make_app
from crosstie.plugins.server.embedding import EmbeddingRoute
from crosstie.plugins.server.generating import GeneratingRoutes
from crosstie.plugins.server.metrics import Metrics
from crosstie.plugins.server.settings import Settings
from crosstie.plugins.server.worker import Worker

if TYPE_CHECKING:
    from crosstie.plugins.onnx.encoder import Encoder

MAX_SLOW_SENDERS = 64
_GRACE_SECONDS = 1


def _owes(connection: Any) -> bool:
    """Whether its client has begun a request and not finished it. uvicorn itself closes one that is idle."""
    cycle = connection.cycle
    if cycle is None or cycle.more_body:
        return True
    return bool(cycle.response_complete and connection.timeout_keep_alive_task is None)


class Server(uvicorn.Server):
    """It serves a language model, an encoder, or both."""

    def __init__(self, engine: Engine | None, settings: Settings, encoder: Encoder | None = None) -> None:
        metrics, routes, names = Metrics(engine), list[Routes](), list[str]()
        self._worker = Worker(engine, settings.queue, metrics) if engine else None
        if self._worker:
            routes.append(GeneratingRoutes(self._worker, settings))
            names.append(settings.name)
        if encoder:
            routes.append(EmbeddingRoute(encoder, settings))
            names.append(encoder.name)
        self._request_seconds = settings.request_seconds
        self._sending: dict[tuple[Any, Any], float] = {}
        """For each connection that owes the rest of a request, with its latest request, since when it has."""
        app = make_app(routes, names, self._worker, metrics, settings)
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._worker:
            self._worker.start()
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        self._drop_slow_senders()
        return await super().on_tick(counter)

    def _drop_slow_senders(self) -> None:
        """uvicorn would wait for ever. A body that is late has had its 408 by now, and headers get no answer."""
        now, connections = time.monotonic(), list[Any](self.server_state.connections)
        self._sending = {
            (each, each.cycle): self._sending.get((each, each.cycle), now) for each in filter(_owes, connections)
        }
        slow = sorted(
            (key for key, since in self._sending.items() if now - since > _GRACE_SECONDS), key=self._sending.__getitem__
        )
        for place, key in enumerate(slow):
            if (
                len(slow) - place > MAX_SLOW_SENDERS
                or now - self._sending[key] > self._request_seconds + _GRACE_SECONDS
            ):
                key[0].transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Replies end first, with an error, or uvicorn would wait for them.
        if self._worker:
            await self._worker.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_stalled_clients)
        await super().shutdown(sockets)

    def _drop_stalled_clients(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

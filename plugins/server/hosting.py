"""Runs the application and its worker under uvicorn."""

import asyncio
import socket

import uvicorn

from crosstie.plugins.generation import Engine
from crosstie.plugins.server.app import Settings, make_app
from crosstie.plugins.server.worker import Worker

_GRACE_SECONDS = 1


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._worker = Worker(engine, settings.queue)
        app = make_app(self._worker, settings)
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off"))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Replies end first, with an error, or uvicorn would wait for them.
        await self._worker.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_stalled_clients)
        await super().shutdown(sockets)

    def _drop_stalled_clients(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

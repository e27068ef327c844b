"""Runs the application and its worker under uvicorn."""

import socket

import uvicorn

from crosstie.plugins.generation import Engine
from crosstie.plugins.server.app import Settings, make_app
from crosstie.plugins.server.worker import Worker

_GRACE_SECONDS = 3


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._worker = Worker(engine, settings.queue)
        app = make_app(self._worker, settings)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_GRACE_SECONDS)
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Replies end first, with an error, or uvicorn would wait for them.
        await self._worker.stop()
        await super().shutdown(sockets)

"""Drives the engine on a thread of its own, and hands its tokens to the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import crosstie as ct
from crosstie.plugins.generation import Engine, Request
from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.metrics import Metrics
from crosstie.plugins.server.schemas import Generation

DELIVERY_SECONDS = 0.04
"""Tokens that come faster are streamed together, as each delivery takes a core and the interpreter from the engine."""

_log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """New text, and the counts so far."""

    text: str
    finish: str | None
    tokens: int
    reused_tokens: int


@dataclass(eq=False)
class Job:
    prompt_ids: Sequence[int]
    asked: Generation
    arrived: float | None = field(default_factory=time.monotonic)
    """None once its first token has come."""
    news: asyncio.Queue[Piece | ApiError] = field(default_factory=asyncio.Queue)
    request: Request | None = None
    delivered: int = 0
    """How much of the request's text has gone to the event loop."""

    async def pieces(self) -> AsyncIterator[Piece]:
        while True:
            piece = await self.news.get()
            if isinstance(piece, ApiError):
                raise piece
            yield piece
            if piece.finish:
                return


class Worker:
    """Its public methods are for the event loop. Only the thread touches the engine's requests."""

    def __init__(self, engine: Engine, queue_limit: int) -> None:
        self.engine, self.metrics = engine, Metrics(engine)
        self.failure: str | None = None
        """Why it can take no more jobs."""
        self._capacity = engine.parallel + queue_limit
        self._open: set[Job] = set()
        self._jobs: dict[Request, Job] = {}
        self._last_delivery = 0.0
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drive, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        self._fail("the server is shutting down", for_good=True)
        self._orders.put(None)
        await asyncio.to_thread(self._thread.join)

    def require_room(self) -> None:
        if self.failure:
            raise ApiError(503, "unavailable", self.failure)
        if len(self._open) >= self._capacity:
            raise ApiError(429, "queue_full", "every slot is busy and the queue is full; try again shortly")

    def submit(self, prompt_ids: Sequence[int], asked: Generation) -> Job:
        self.require_room()
        job = Job(prompt_ids, asked)
        self._open.add(job)
        self._orders.put(partial(self._begin, job))
        return job

    def cancel(self, job: Job) -> None:
        """Harmless when the job has ended."""
        if job in self._open:
            self._orders.put(partial(self._abandon, job))
            self._deliver([(job, ApiError(499, "cancelled", "the client has gone"))])

    def _deliver(self, news: Sequence[tuple[Job, Piece | ApiError]]) -> None:
        for job, piece in news:
            if job not in self._open:
                continue
            job.news.put_nowait(piece)
            if isinstance(piece, Piece) and job.arrived is not None:
                self.metrics.first_token(time.monotonic() - job.arrived)
                job.arrived = None
            if outcome := piece.finish if isinstance(piece, Piece) else piece.code:
                self._open.remove(job)
                self.metrics.outcomes[outcome] += 1

    def _fail(self, message: str, for_good: bool) -> None:
        self.failure = self.failure or (message if for_good else None)
        for job in list(self._open):
            self._orders.put(partial(self._abandon, job))
            self._deliver([(job, ApiError(503, "unavailable", message))])

    def _drive(self) -> None:
        while True:
            try:
                while not (self.engine.busy and self._orders.empty()):
                    order = self._orders.get()
                    if order is None:
                        return
                    order()
                self._step()
            except Exception as error:
                _log.error("error: a step failed: %s", error, exc_info=not isinstance(error, ct.Error))
                self._after_a_failed_step(error)

    def _step(self) -> None:
        updates, now, news = self.engine.step(), time.monotonic(), []
        # A reply's first and last tokens go at once.
        urgent = {each.request for each in updates if each.finish or len(each.request.ids) == len(each.ids)}
        due = now - self._last_delivery >= DELIVERY_SECONDS
        for request, job in list(self._jobs.items()):
            if request in urgent or (due and job.asked.stream and len(request.text) > job.delivered):
                text, job.delivered = request.text[job.delivered :], len(request.text)
                news.append((job, Piece(text, request.finish, len(request.ids), request.stats.reused_tokens)))
            if request.finish:
                del self._jobs[request]
        if news:
            self._last_delivery = now if due else self._last_delivery
            self._loop.call_soon_threadsafe(self._deliver, news)

    def _after_a_failed_step(self, error: Exception) -> None:
        message = f"the model failed: {error}" if isinstance(error, ct.Error) else "the model failed; see the log"
        if isinstance(error, ct.DeviceLost):
            self._loop.call_soon_threadsafe(self._fail, message, True)
        jobs = list(self._jobs.values())
        for job in jobs:
            self._abandon(job)
        self._loop.call_soon_threadsafe(self._deliver, [(job, ApiError(500, "failed", message)) for job in jobs])

    def _begin(self, job: Job) -> None:
        asked = job.asked
        try:
            job.request = self.engine.submit(
                job.prompt_ids,
                max_tokens=asked.max_tokens,
                sampling=asked.sampling(),
                stop=asked.stop,
                ignore_eos=asked.ignore_eos,
            )
        except Exception as error:
            refusal = ApiError(400, "invalid_value", str(error))
            self._loop.call_soon_threadsafe(self._deliver, [(job, refusal)])
        else:
            self._jobs[job.request] = job

    def _abandon(self, job: Job) -> None:
        if job.request and self._jobs.pop(job.request, None):
            self.engine.cancel(job.request)

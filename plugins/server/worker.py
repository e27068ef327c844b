"""Drives the engine on a thread of its own, and hands its tokens to the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import crosstie as ct
from crosstie.plugins.generation import Engine, Logprobs, Request
from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.metrics import Metrics

DELIVERY_SECONDS = 0.04
"""Tokens that come faster are streamed together, as each delivery takes a core and the interpreter from the engine."""

_log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """What is new of one choice, and its counts so far."""

    choice: int
    text: str
    logprobs: Sequence[Logprobs]
    finish: str | None
    tokens: int
    reused_tokens: int


@dataclass(eq=False)
class Job:
    prompt_ids: Sequence[int]
    choices: Sequence[Mapping[str, Any]]
    """For each, the other arguments of `Engine.submit`."""
    streams: bool
    arrived: float | None = field(default_factory=time.monotonic)
    """None once its first token has come."""
    finished: int = 0
    news: asyncio.Queue[Piece | ApiError] = field(default_factory=asyncio.Queue)

    async def pieces(self) -> AsyncIterator[Piece]:
        left = len(self.choices)
        while left:
            piece = await self.news.get()
            if isinstance(piece, ApiError):
                raise piece
            left -= bool(piece.finish)
            yield piece


@dataclass
class _Choice:
    job: Job
    index: int
    text_given: int = 0
    logprobs_given: int = 0

    def news(self, request: Request) -> Piece | ApiError:
        if request.error:
            return ApiError(400, "invalid_value", request.error)
        text, logprobs = request.text[self.text_given :], request.logprobs[self.logprobs_given :]
        self.text_given, self.logprobs_given = len(request.text), len(request.logprobs)
        return Piece(self.index, text, logprobs, request.finish, len(request.ids), request.stats.reused_tokens)


class Worker:
    """Its public methods are for the event loop. Only the thread touches the engine's requests."""

    def __init__(self, engine: Engine, queue_limit: int, metrics: Metrics) -> None:
        self.engine, self._metrics = engine, metrics
        self.failure: str | None = None
        """Why it can take no more jobs."""
        self._capacity = engine.parallel + queue_limit
        self._open: set[Job] = set()
        self._choices: dict[Request, _Choice] = {}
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

    def require_room(self, count: int = 1) -> None:
        if self.failure:
            raise ApiError(503, "unavailable", self.failure)
        if count > self._capacity:
            raise ApiError(400, "invalid_value", f"n is over the {self._capacity} sequences that may run or wait", "n")
        if count + sum(len(job.choices) - job.finished for job in self._open) > self._capacity:
            raise ApiError(429, "queue_full", "every slot is busy and the queue is full; try again shortly")

    def submit(self, job: Job) -> None:
        self.require_room(len(job.choices))
        self._open.add(job)
        self._orders.put(partial(self._begin, job))

    def cancel(self, job: Job) -> None:
        """Harmless when the job has ended."""
        if job in self._open:
            self._deliver([(job, ApiError(499, "cancelled", "the client has gone"))])

    def _deliver(self, news: Sequence[tuple[Job, Piece | ApiError]]) -> None:
        for job, piece in news:
            if job not in self._open:
                continue
            job.news.put_nowait(piece)
            if isinstance(piece, ApiError):
                self._orders.put(partial(self._abandon, job))
                self._close(job, piece.code)
                continue
            if job.arrived is not None:
                self._metrics.first_token.observe(time.monotonic() - job.arrived)
                job.arrived = None
            job.finished += bool(piece.finish)
            if piece.finish and job.finished == len(job.choices):
                self._close(job, piece.finish)

    def _close(self, job: Job, outcome: str) -> None:
        self._open.remove(job)
        self._metrics.outcomes.labels(outcome).inc()

    def _fail(self, message: str, for_good: bool) -> None:
        self.failure = self.failure or (message if for_good else None)
        for job in list(self._open):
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
        for request, choice in list(self._choices.items()):
            if request in urgent or (due and choice.job.streams and len(request.text) > choice.text_given):
                news.append((choice.job, choice.news(request)))
            if request.finish:
                del self._choices[request]
        if news:
            self._last_delivery = now if due else self._last_delivery
            self._loop.call_soon_threadsafe(self._deliver, news)

    def _after_a_failed_step(self, error: Exception) -> None:
        message = f"the model failed: {error}" if isinstance(error, ct.Error) else "the model failed; see the log"
        if isinstance(error, ct.DeviceLost):
            self._loop.call_soon_threadsafe(self._fail, message, True)
        jobs = {choice.job for choice in self._choices.values()}
        for job in jobs:
            self._abandon(job)
        self._loop.call_soon_threadsafe(self._deliver, [(job, ApiError(500, "failed", message)) for job in jobs])

    def _begin(self, job: Job) -> None:
        try:
            for index, options in enumerate(job.choices):
                self._choices[self.engine.submit(job.prompt_ids, **options)] = _Choice(job, index)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._deliver, [(job, ApiError(400, "invalid_value", str(error)))])

    def _abandon(self, job: Job) -> None:
        for request in [request for request, choice in self._choices.items() if choice.job is job]:
            del self._choices[request]
            self.engine.cancel(request)

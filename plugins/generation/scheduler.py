"""Continuous batching: gives requests slots and pages, reads their prompts, and keeps decode steps queued."""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import crosstie as ct
from crosstie.plugins.generation.decoder import NO_TOKEN, Decoder, Lane, Step
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.errors import GenerationError
from crosstie.plugins.generation.pacing import Pacer
from crosstie.plugins.generation.requests import Request, Stats, Update
from crosstie.plugins.generation.sampling import Sampler
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.slots import Slot
from crosstie.plugins.generation.steering import Chances


@dataclass(eq=False)
class _Running:
    request: Request
    slot: Slot
    drafted_at: int = 0
    """How many tokens the sequence had when the drafter last settled."""

    promised: int = 0
    """How many more the queued steps would give it, if all their drafts stood."""
    reached: int | None = None
    """How many were in its slot when it last had to give up its pages. None until it first has some."""
    has_pages: bool = False

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.request.ids)

    @property
    def longest(self) -> int:
        return len(self.request.prompt_ids) + self.request.max_tokens

    @property
    def lane(self) -> Lane:
        request = self.request
        return Lane(self.slot, request.ids[-1], request.sampling, request.key, under_way=self.promised > 0)

    def reach(self, more: int) -> int:
        """The tokens that its slot must hold for a step that gives `more`."""
        return min(self.length - 1 + self.promised + more, self.longest)


class _Queued(NamedTuple):
    pending: ct.Pending
    step: Step
    seated: list[_Running]


class Scheduler:
    """`depth` is the length of every draft, or, with a pacer, the most that it may choose.

    Requests are read in the order of their coming. When the pool runs dry, the latest that has pages gives them up and
    is read again later. The pool holds a whole context, so the earliest always goes on.
    """

    def __init__(self, session: Session, drafter: Drafter | None, depth: int, pacer: Pacer | None) -> None:
        self.decoder = Decoder(session, drafter)
        self.stats = Stats()
        self.waiting: deque[Request] = deque()
        self.depth, self.pacer, self.reuse = depth, pacer, True
        self.idle = list(session.slots)
        self._session, self._store, self._drafter = session, session.store, drafter
        self._reading: deque[_Running] = deque()
        self._decoding: list[_Running] = []
        self._seated: list[_Running] = []
        self._step = Step(0, 0, Sampler(), 0)
        self._queued: deque[_Queued] = deque()
        self._chunks: deque[ct.Pending] = deque()
        # Where a device works while the host goes on, a step waits behind the one whose token is being read.
        self._ahead = 2 if any(device.capabilities.events for device in session.placement) else 1
        self._clock, self._compiling, self._steady = 0.0, 0.0, False

    @property
    def running(self) -> list[Request]:
        return [each.request for each in (*self._reading, *self._decoding)]

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._reading or self.waiting)

    def step(self, prompts_first: bool) -> list[Update]:
        if not self._queued and not self._chunks:
            # The devices have been idle since the last step, so that time is the caller's.
            self._lap()
        while self.waiting and self.idle:
            self._reading.append(_Running(self.waiting.popleft(), self.idle.pop(0)))
        if self._reading and (self._reading[0].has_pages or self._begin(self._reading[0])):
            running = self._reading[0]
            if first_token := self._read(running):
                # The others' next step goes behind the prompt, so the devices have work while this one is seated.
                updates = [] if prompts_first else self._decode()
                return [*updates, self._join(running, first_token)] if running.has_pages else updates
            if prompts_first:
                return []
        return self._decode()

    def cancel(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            request.finish = "cancelled"
        for each in [each for each in (*self._reading, *self._decoding) if each.request is request]:
            request.finish = "cancelled"
            self._release(each)

    def abandon(self) -> None:
        """After a step that did not finish, trust nothing that it may have touched."""
        for request in (*self.waiting, *self.running):
            self.cancel(request)
        self.idle = list(self._session.slots)
        self._store.forget()

    def _lap(self) -> float:
        """The time since the last lap, less what went into compiling."""
        now, compiling = time.perf_counter(), self._session.executables.seconds
        seconds, compiled = now - self._clock, compiling - self._compiling
        self._clock, self._compiling = now, compiling
        if compiled:
            for stats in (self.stats, *(request.stats for request in self.running)):
                stats.compile_seconds += compiled
        return seconds - compiled

    def _begin(self, running: _Running) -> bool:
        """Give it pages for all that it has to read, if that leaves one for each sequence that may yet need one."""
        ids, slot = running.request.prompt_ids, running.slot
        spare = sum(len(each.slot.pages) < self._session.limits.pages_for(each.longest) for each in self._decoding)
        self._empty_unused_slots()
        running.has_pages = self._store.begin(slot, ids, running.length, reuse=self.reuse, spare=spare)
        if running.has_pages:
            for stats in (self.stats, running.request.stats):
                if running.reached is None:
                    stats.prompt_tokens += len(ids)
                    stats.reused_tokens += slot.length
                else:
                    stats.recomputed_tokens += max(running.reached - slot.length, 0)
        return running.has_pages

    def _empty_unused_slots(self) -> None:
        """What `Engine.logits` or a user of the session left in them is dropped only if pages could run short."""
        if self._session.limits.may_run_dry:
            waiting = [each.slot for each in self._reading if not each.has_pages]
            for slot in (*self.idle, *waiting):
                if slot.pages:
                    self._store.end(slot)

    def _release(self, running: _Running) -> None:
        request = running.request
        if running in self._reading:
            self._reading.remove(running)
            self._chunks.clear()
        else:
            self._decoding.remove(running)
            if self._session.executables.throughput:
                self._store.share_reply(running.slot, request.prompt_ids + request.ids)
        self._store.end(running.slot)
        self.idle.append(running.slot)
        if not self._decoding:
            self._queued.clear()
            self._seated = []

    def _set_aside_latest(self) -> None:
        if not (self._reading and self._reading[0].has_pages):
            self._reading.appendleft(self._decoding.pop())
        running, self._seated = self._reading[0], []
        running.has_pages, running.reached, running.drafted_at = False, running.slot.length, 0
        self._store.end(running.slot)

    def _read(self, running: _Running) -> ct.Pending | None:
        """Queue a chunk. After the last of a new prompt, also queue the choice of its first token, and give that."""
        request, slot, first_token, self._steady = running.request, running.slot, None, False
        if slot.length < len(request.prompt_ids):
            self._chunks.append(self._session.read(slot, request.prompt_ids))
            self._store.share(slot, request.prompt_ids)
        else:
            self._chunks.append(self._session.replay(slot, request.prompt_ids + request.ids[:-1]))
        if not request.ids and slot.length == running.length:
            first_token = self.decoder.first_token(slot.length - 1, request)
        elif request.ids and slot.length == running.length - 1:
            self._start_decoding()
        elif self._ahead == 1 or len(self._chunks) > len(self._session.executables.devices):
            # Once each device has a chunk to work on, queuing more would only delay a cancellation.
            self._chunks.popleft().result()
        self._count_reading(request)
        return first_token

    def _join(self, running: _Running, first_token: ct.Pending) -> Update:
        chosen, chances = first_token.result()
        self._count_reading(running.request)
        self._start_decoding()
        return self._extend(running, [int(chosen[0, 0])], chances, 0)

    def _start_decoding(self) -> None:
        self._chunks.clear()
        self._decoding.append(self._reading.popleft())

    def _count_reading(self, request: Request) -> None:
        seconds = self._lap()
        for stats in (self.stats, request.stats):
            stats.prompt_seconds += seconds

    def _extend(self, running: _Running, tokens: list[int], chances: Chances | None, lane: int) -> Update:
        request = running.request
        if NO_TOKEN in tokens:
            self._store.wipe()
            raise GenerationError(
                "the model's logits are NaN or infinite: its weights are damaged, or its values overflow; "
                "download it again, or try another device"
            )
        update = request.extend(tokens)
        if chances and request.alternatives is not None:
            request.logprobs += chances.listed(lane, update.ids, request.alternatives)
        for stats in (self.stats, running.request.stats):
            stats.tokens += len(update.ids)
        if update.finish:
            self._release(running)
        return update

    def _decode(self) -> list[Update]:
        updates: list[Update] = []
        if self._decoding and (self._steered or self._wanted_depth() != self._step.depth):
            while self._queued:
                updates += self._collect()
        while self._decoding and len(self._queued) < (1 if self._steered else self._ahead) and self._more_wanted():
            depth = self._step.depth if self._queued else self._wanted_depth()
            if self._reserve(depth + 1):
                self._queue(depth)
            elif self._queued:
                break
            else:
                self._set_aside_latest()
        return updates or (self._collect() if self._queued else [])

    @property
    def _steered(self) -> bool:
        return any(each.request.guide for each in self._decoding)

    def _reserve(self, more: int) -> bool:
        """Find pages for a step that gives each sequence `more` tokens."""
        if not self._store.reserve({each.slot: each.reach(more) for each in self._decoding}):
            return False
        if self._store.stale and len(self._decoding) > 1:
            # With a page in hand for each, the table is sent once in a page's worth of steps, however many there are.
            further = {each.slot: each.reach(more + self._session.limits.page) for each in self._decoding}
            self._store.reserve(further, spare=2 * len(further))
        self._store.send_table()
        return True

    def _queue(self, depth: int) -> None:
        if self._seated != self._decoding or depth != self._step.depth:
            self._seat(depth)
        for each in self._seated:
            each.promised += depth + 1
        span = self._session.span(max(each.slot.length + each.promised for each in self._seated))
        if span != self._step.span:
            self._step = self._step._replace(span=span)
        if self._steered:
            pending = self.decoder.steered(self._step, [each.request for each in self._seated])
        else:
            pending = self.decoder.compiled(self._step).submit()
        self._queued.append(_Queued(pending, self._step, self._seated))

    def _wanted_depth(self) -> int:
        if self.pacer is None:
            return self.depth
        return self.pacer.depth(self.decoder.lanes_for(len(self._decoding)), self._missed())

    def _missed(self) -> int:
        lags = self._drafter and self._drafter.lags
        return sum(each.length - each.drafted_at for each in self._decoding) if lags else 0

    def _more_wanted(self) -> bool:
        """Whether any reply could go on after the queued steps, if all their drafts stood."""
        return any(len(each.request.ids) + each.promised < each.request.max_tokens for each in self._decoding)

    def _seat(self, depth: int) -> None:
        self._seated, self._steady = list(self._decoding), False
        requests, lanes = [each.request for each in self._seated], self.decoder.lanes_for(len(self._seated))
        if depth and self._drafter and (missed := self._missed()):
            self._count_decoding(self._lap())
            for each, request in zip(self._seated, requests, strict=True):
                if each.drafted_at < each.length:
                    self._drafter.catch_up(each.slot.index, request.prompt_ids + request.ids, each.drafted_at)
                    each.drafted_at = each.length
            self._count_decoding(seconds := self._lap())
            if self.pacer:
                self.pacer.caught_up(lanes, missed, seconds)
        self.decoder.seat([each.lane for each in self._seated])
        sampler = Sampler.serving([request.sampling for request in requests], self._session.model.vocabulary)
        self._step = Step(lanes, depth, sampler, 0)

    def _count_decoding(self, seconds: float) -> None:
        self.stats.decode_seconds += seconds
        for each in self._decoding:
            each.request.stats.decode_seconds += seconds

    def _collect(self) -> list[Update]:
        pending, (lanes, depth, _, _), seated = self._queued.popleft()
        rows, chances = pending.result()
        self._count_decoding(seconds := self._lap())
        updates, accepted = [], []
        for lane, (running, row) in enumerate(zip(seated, rows.tolist(), strict=False)):
            running.promised -= depth + 1
            if running.request.finish:
                continue
            count = row[-1] if depth else 1
            running.slot.advance(depth + 1, depth + 1)
            running.slot.rollback(depth + 1 - count)
            updates.append(self._extend(running, row[:count], chances, lane))
            accepted.append(count - 1)
            for stats in (self.stats, running.request.stats):
                stats.decoded_tokens += len(updates[-1].ids)
                if depth:
                    stats.count_drafts(depth, count - 1)
            if depth:
                running.drafted_at = running.length
        if self.pacer:
            self.pacer.record(lanes, depth, accepted, seconds if self._steady else None)
        self._steady = True
        return updates

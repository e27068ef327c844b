"""Continuous batching: gives requests slots and pages, reads their prompts, and keeps decode steps queued."""

import time
from collections import deque
from typing import NamedTuple

import crosstie as ct
from crosstie.plugins.generation.decoder import NO_TOKEN, Decoder, Step
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.errors import GenerationError
from crosstie.plugins.generation.pacing import Pacer
from crosstie.plugins.generation.requests import Request, Stats, Update
from crosstie.plugins.generation.running import Running
from crosstie.plugins.generation.sampling import Sampler
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.steering import Chances

_PAGES_IN_HAND = 4
"""Between all sequences, but at least one each."""


class _Chunk(NamedTuple):
    """Of a prompt, in a packed step."""

    running: Running
    tokens: int
    first_token: ct.Pending | None


class _Queued(NamedTuple):
    pending: ct.Pending
    step: Step
    seated: list[Running]
    chunk: _Chunk | None = None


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
        self._session, self._store, self._shapes, self._drafter = session, session.store, session.shapes, drafter
        # Over several devices, a prompt's chunks do better one behind another.
        self._may_pack = session.executables.throughput and len(session.executables.devices) == 1 and len(self.idle) > 1
        self._reading: deque[Running] = deque()
        self._joining: list[Running] = []
        """Those whose first token is queued behind a packed step."""
        self._decoding: list[Running] = []
        self._seated: list[Running] = []
        self._step = Step(0, 0, Sampler(), 0)
        self._queued: deque[_Queued] = deque()
        self._chunks: deque[ct.Pending] = deque()
        # Where a device works while the host goes on, a step waits behind the one whose token is being read.
        self._ahead = 2 if any(device.capabilities.events for device in session.placement) else 1
        self._clock, self._compiling, self._steady = 0.0, 0.0, False

    @property
    def running(self) -> list[Request]:
        return [each.request for each in self._with_slots]

    @property
    def _with_slots(self) -> list[Running]:
        return [*self._reading, *self._joining, *self._decoding]

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._joining or self._reading or self.waiting)

    def step(self, prompts_first: bool) -> list[Update]:
        if not self._queued and not self._chunks:
            # The devices have been idle since the last step, so that time is the caller's.
            self._lap()
        while self.waiting and self.idle:
            self._reading.append(Running(self.waiting.popleft(), self.idle.pop(0)))
        if (running := self._next_to_read()) and (prompts_first or not self._packs(running)):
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
        for each in [each for each in self._with_slots if each.request is request]:
            request.finish = "cancelled"
            self._release(each)

    def abandon(self) -> None:
        """After a step that did not finish, trust nothing that it may have touched."""
        for request in (*self.waiting, *self.running):
            self.cancel(request)
        self.idle = list(self._session.slots)
        self._store.forget()

    def warm_up(self, step: Step) -> None:
        """Compile it, and the packed steps that would stand in for it."""
        self.decoder.compiled(step)
        if self._may_pack and not step.depth and step.lanes == self._shapes.packed_lanes(step.lanes):
            for width in self._shapes.packed_widths(step.lanes):
                self.decoder.warm_up_packed(step, width)

    def _lap(self) -> float:
        """The time since the last lap, less what went into compiling."""
        now, compiling = time.perf_counter(), self._session.executables.seconds
        seconds, compiled = now - self._clock, compiling - self._compiling
        self._clock, self._compiling = now, compiling
        if compiled:
            for stats in (self.stats, *(request.stats for request in self.running)):
                stats.compile_seconds += compiled
        return seconds - compiled

    def _next_to_read(self) -> Running | None:
        if self._reading and (self._reading[0].has_pages or self._begin(self._reading[0])):
            return self._reading[0]
        return None

    def _packs(self, running: Running) -> bool:
        """Whether its next chunk is to share a decode step."""
        unread = running.has_pages and running.slot.length < len(running.request.prompt_ids)
        return bool(self._may_pack and unread and self._decoding) and not self._steered and not self._wanted_depth()

    def _begin(self, running: Running) -> bool:
        """Give it pages for all that it has to read, if that leaves one for each sequence that may yet need one."""
        ids, slot = running.request.prompt_ids, running.slot
        growing = (*self._joining, *self._decoding)
        spare = sum(len(each.slot.pages) < self._session.limits.pages_for(each.longest) for each in growing)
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

    def _release(self, running: Running) -> None:
        request = running.request
        if running in self._reading:
            self._reading.remove(running)
            self._chunks.clear()
        elif running in self._joining:
            self._joining.remove(running)
        else:
            self._decoding.remove(running)
            if self._session.executables.throughput:
                self._store.share_reply(running.slot, request.prompt_ids + request.ids)
        self._store.end(running.slot)
        self.idle.append(running.slot)
        if not self._decoding and not self._joining:
            self._queued.clear()
            self._seated = []

    def _set_aside_latest(self) -> None:
        if not (self._reading and self._reading[0].has_pages):
            self._reading.appendleft(self._decoding.pop())
        running, self._seated = self._reading[0], []
        running.has_pages, running.reached, running.drafted_at = False, running.slot.length, 0
        self._store.end(running.slot)

    def _read(self, running: Running) -> ct.Pending | None:
        """Queue a chunk by itself, and give what `_finish_reading` does."""
        request, slot, self._steady = running.request, running.slot, False
        if slot.length < len(request.prompt_ids):
            stop = self._store.next_stop(slot, request.prompt_ids)
            self._chunks.append(self._session.read(slot, request.prompt_ids[:stop]))
            self._store.share(slot, request.prompt_ids)
        else:
            self._chunks.append(self._session.replay(slot, request.prompt_ids + request.ids[:-1]))
        first_token = self._finish_reading(running)
        if not running.is_read and (self._ahead == 1 or len(self._chunks) > len(self._session.executables.devices)):
            # Once each device has a chunk to work on, queuing more would only delay a cancellation.
            self._chunks.popleft().result()
        self._count_reading(request, self._lap())
        return first_token

    def _finish_reading(self, running: Running) -> ct.Pending | None:
        """After its last chunk, a reply that was set aside goes on, and a new one has its first token queued."""
        if running.is_read and not running.request.ids:
            return self.decoder.first_token(running.slot.length - 1, running.request)
        if running.is_read:
            self._start_decoding(running)
        return None

    def _join(self, running: Running, first_token: ct.Pending) -> Update:
        chosen, chances = first_token.result()
        self._count_reading(running.request, self._lap())
        self._start_decoding(running)
        return self._extend(running, [int(chosen[0, 0])], chances, 0)

    def _start_decoding(self, running: Running) -> None:
        self._chunks.clear()
        (self._joining if running in self._joining else self._reading).remove(running)
        self._decoding.append(running)

    def _count_reading(self, request: Request, seconds: float) -> None:
        for stats in (self.stats, request.stats):
            stats.prompt_seconds += seconds

    def _extend(self, running: Running, tokens: list[int], chances: Chances | None, lane: int) -> Update:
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
        ahead = 1 if self._steered else self._ahead
        while self._decoding and len(self._queued) < ahead and self._more_wanted():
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
        if self._store.stale:
            # With pages in hand for each, the table is seldom sent, however many sequences there are.
            in_hand = self._session.limits.page * max(_PAGES_IN_HAND // len(self._decoding), 1)
            further = {each.slot: each.reach(more + in_hand) for each in self._decoding}
            self._store.reserve(further, spare=2 * len(further))
        self._store.send_table()
        return True

    def _queue(self, depth: int) -> None:
        packed, sequences = not depth and self._reading and self._packs(self._reading[0]), len(self._decoding)
        lanes = self._shapes.packed_lanes(sequences) if packed else self._shapes.lanes(sequences)
        if set(self._seated) != set(self._decoding) or (lanes, depth) != self._step[:2]:
            self._seat(lanes, depth)
        for each in self._seated:
            each.promised += depth + 1
        span = self._session.span(max(each.slot.length + each.promised for each in self._seated))
        if span != self._step.span:
            self._step = self._step._replace(span=span)
        chunk = None
        if packed:
            pending, chunk = self._pack(self._reading[0])
        elif self._steered:
            pending = self.decoder.steered(self._step, [each.request for each in self._seated])
        else:
            pending = self.decoder.compiled(self._step).submit()
        self._queued.append(_Queued(pending, self._step, self._seated, chunk))

    def _pack(self, running: Running) -> tuple[ct.Pending, _Chunk]:
        """Queue the step, with a chunk of this prompt in it."""
        request, slot = running.request, running.slot
        unread = request.prompt_ids[slot.length : self._store.next_stop(slot, request.prompt_ids)]
        width = self._shapes.packed_width(self._step.lanes, len(unread))
        part = unread[:width]
        pending = self.decoder.packed(self._step, self._session.batch({slot: part}, width))
        slot.advance(len(part), 1)
        self._store.share(slot, request.prompt_ids)
        if first_token := self._finish_reading(running):
            self._joining.append(self._reading.popleft())
        return pending, _Chunk(running, len(part), first_token)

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

    def _seat(self, lanes: int, depth: int) -> None:
        # A GPU starts on the lanes in order, and a long one that came last would finish alone.
        self._seated, self._steady = sorted(self._decoding, key=lambda each: -each.length), False
        requests = [each.request for each in self._seated]
        if depth and self._drafter and (missed := self._missed()):
            self._count_decoding(self._lap())
            for each, request in zip(self._seated, requests, strict=True):
                if each.drafted_at < each.length:
                    self._drafter.catch_up(each.slot.index, request.prompt_ids + request.ids, each.drafted_at)
                    each.drafted_at = each.length
            self._count_decoding(seconds := self._lap())
            if self.pacer:
                self.pacer.caught_up(lanes, missed, seconds)
        self.decoder.seat([each.lane for each in self._seated], lanes)
        sampler = Sampler.serving([request.sampling for request in requests], self._session.model.vocabulary)
        self._step = Step(lanes, depth, sampler, 0)

    def _count_decoding(self, seconds: float) -> None:
        self.stats.decode_seconds += seconds
        for each in self._decoding:
            each.request.stats.decode_seconds += seconds

    def _collect(self) -> list[Update]:
        pending, (lanes, depth, _, _), seated, chunk = self._queued.popleft()
        rows, chances = pending.result()
        seconds = self._lap()
        reading = seconds * chunk.tokens / (chunk.tokens + len(seated)) if chunk else 0.0
        self._count_decoding(seconds - reading)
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
            self.pacer.record(lanes, depth, accepted, seconds if self._steady and not chunk else None)
        self._steady = True
        if chunk:
            self._count_reading(chunk.running.request, reading)
            if chunk.first_token and not chunk.running.request.finish:
                updates.append(self._join(chunk.running, chunk.first_token))
        return updates

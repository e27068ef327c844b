"""A loaded model, and all that can be asked of it."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie.plugins.architectures.model import weight_bytes
from crosstie.plugins.files import ModelFile
from crosstie.plugins.generation.decoder import Decoder, Step
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.errors import GenerationError, whole_number
from crosstie.plugins.generation.grammars import Grammar
from crosstie.plugins.generation.pacing import Pacer
from crosstie.plugins.generation.requests import Request, Stats, Update
from crosstie.plugins.generation.sampling import Sampler, Sampling
from crosstie.plugins.generation.scheduler import Scheduler
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.steering import MAX_ALTERNATIVES
from crosstie.plugins.generation.store import Occupancy

if TYPE_CHECKING:
    from crosstie.plugins.files import Tokenizer

Draft = int | Literal["auto"]
Prompt = Sequence[int] | str | Sequence[Mapping[str, Any]]
GREEDY = Sampling()


class _Loaded(NamedTuple):
    """All of an engine that holds memory on devices."""

    file: ModelFile
    session: Session
    drafter: Drafter | None
    scheduler: Scheduler

    def untie(self) -> None:
        """Compiled steps and the drafter refer back to what holds them, and would wait for the collector."""
        self.session.executables.forget()
        self.scheduler.decoder.forget()
        self.session.follower = None


class Engine:
    """Made by `load`. One thread drives it; only `validate` and the counts may be used from others.

    Its memory is freed when it is dropped or closed, or at the end of a `with` block.
    """

    def __init__(self, file: ModelFile, session: Session, drafter: Drafter | None, draft: Draft) -> None:
        model, limits = session.model, session.limits
        self.context, self.parallel, self.vocabulary = limits.context, limits.slots, model.vocabulary
        self.heads = len(model.heads)
        """How many heads the model has for predicting further tokens."""
        self.devices, self.placement = session.executables.devices, session.placement
        self.weight_bytes = weight_bytes(model.embedding, model.layer_inputs, model.blocks, model.norm, model.output)
        self.weight_bytes += drafter.weight_bytes if drafter else 0
        self.state_bytes = limits.nbytes([memory for block in model.blocks for memory in block.mixer.memory])
        self.state_bytes += drafter.state_bytes(limits) if drafter else 0
        self.shortfall = ""
        """Why the model does not fit, if it was loaded with `must_fit=False` and does not."""
        loaded = _Loaded(file, session, drafter, Scheduler(session, drafter, 0, None))
        self._held: _Loaded | None = loaded
        self._untie = weakref.finalize(self, loaded.untie)
        self._untie.atexit = False
        self._stats = loaded.scheduler.stats
        self.draft = draft

    def close(self) -> None:
        """Cancel every request, and free the weights, the state and the compiled steps."""
        if self._held:
            self._held.scheduler.abandon()
        self._held = None
        self._untie()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _loaded(self) -> _Loaded:
        if self._held is None:
            raise GenerationError("this engine is closed; load the model again")
        return self._held

    @property
    def file(self) -> ModelFile:
        return self._loaded.file

    @property
    def session(self) -> Session:
        return self._loaded.session

    @property
    def drafter(self) -> Drafter | None:
        return self._loaded.drafter

    @property
    def decoder(self) -> Decoder:
        return self._scheduler.decoder

    @property
    def _scheduler(self) -> Scheduler:
        return self._loaded.scheduler

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.file.tokenizer

    @property
    def stats(self) -> Stats:
        return self._stats

    @property
    def draft(self) -> Draft:
        """The tokens drafted in a step. It can be set to "auto", or to no more than the model was loaded with."""
        return "auto" if self._scheduler.pacer else self._scheduler.depth

    @draft.setter
    def draft(self, draft: Draft) -> None:
        most = self.session.limits.snapshots - 1 if self.drafter else 0
        self._scheduler.depth = most if draft == "auto" else whole_number("draft", draft, 0, most)
        self._scheduler.pacer = Pacer(most, self.drafter.cost) if draft == "auto" and self.drafter and most else None

    @property
    def reuse(self) -> bool:
        """Whether a prompt skips the whole chunks that the pool already holds."""
        return self._scheduler.reuse

    @reuse.setter
    def reuse(self, reuse: bool) -> None:
        self._scheduler.reuse = reuse

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    @property
    def waiting(self) -> int:
        return len(self._scheduler.waiting)

    @property
    def running(self) -> int:
        return self.parallel - len(self._scheduler.idle)

    @property
    def occupancy(self) -> Occupancy:
        return self.session.store.occupancy

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """A text is a user's message, or for a model with no chat template, a text to continue."""
        if not isinstance(prompt, str) and not (len(prompt) and isinstance(prompt[0], Mapping)):
            return cast(Sequence[int], prompt)
        if self.tokenizer is None:
            raise GenerationError(f"{self.file.source} has no tokenizer; give the prompt as token ids")
        if isinstance(prompt, str) and not self.tokenizer.has_chat_template:
            return self.tokenizer.encode(prompt, self.context)
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.tokenizer.encode_chat(messages, self.context)

    def validate(self, ids: Sequence[int]) -> None:
        """Refuse a prompt that is empty, has unknown tokens, or leaves no room for a reply."""
        self.session.check(ids, 1)

    def submit(
        self,
        ids: Prompt,
        max_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        stop: Sequence[str] = (),
        ignore_eos: bool = False,
        *,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        spelt: Collection[str] = (),
    ) -> Request:
        """Queue a request. Its reply ends at the end of the context, if nothing ends it sooner.

        `logprobs` asks for each token's log probability, and for those of so many of the likeliest tokens. The control
        tokens in `spelt` are written out in the text.
        """
        ids = self.encode(ids)
        self.validate(ids)
        room, stop = self.context - len(ids), [stop] if isinstance(stop, str) else stop
        limit = room if max_tokens is None else min(whole_number("max_tokens", max_tokens, 1), room)
        if stop and not self.tokenizer:
            raise GenerationError(f"{self.file.source} has no tokenizer, so it cannot stop at a string")
        if grammar and ignore_eos:
            raise GenerationError("a reply that follows a grammar must end where that does, so it cannot ignore_eos")
        for token in sampling.logit_bias:
            whole_number("a token of logit_bias", token, 0, self.vocabulary - 1)
        logprobs = None if logprobs is None else whole_number("logprobs", logprobs, 0, MAX_ALTERNATIVES)
        spelt = {*spelt, *(grammar.spelt if grammar else ())}
        request = Request(ids, limit, sampling, self.tokenizer, stop, ignore_eos, grammar, logprobs, spelt)
        self._scheduler.waiting.append(request)
        return request

    def step(self, *, prompts_first: bool = False) -> list[Update]:
        """Run a chunk of a prompt, a decode step, or both. If it raises, every request is cancelled.

        With `prompts_first`, nothing decodes while a prompt is being read.
        """
        scheduler = self._scheduler
        try:
            return scheduler.step(prompts_first)
        except BaseException:
            scheduler.abandon()
            raise

    def cancel(self, request: Request) -> None:
        """Free its slot and its pages. A finished request is left as it is."""
        if self._held:
            self._scheduler.cancel(request)

    def stream(self, ids: Prompt, *args: Any, **options: Any) -> Iterator[Update]:
        """A reply, piece by piece. It takes the arguments of `submit`, and closing it cancels the request."""
        request = self.submit(ids, *args, **options)
        given, shown = 0, 0
        try:
            while True:
                while len(request.ids) == given and not request.finish:
                    self.step()
                # Another stream's steps advance this request too, so its progress is read from the request itself.
                update = Update(request, request.ids[given:], request.text[shown:], request.finish)
                given, shown = len(request.ids), len(request.text)
                yield update
                if update.finish:
                    return
        finally:
            self.cancel(request)

    def generate(self, ids: Prompt, *args: Any, **options: Any) -> Request:
        """A finished request. It takes the arguments of `submit`."""
        request = self.submit(ids, *args, **options)
        while not request.finish:
            self.step()
        return request

    def chat(self, prompt: Prompt, *args: Any, **options: Any) -> str:
        """The text of the reply to a text or to messages. It takes the arguments of `submit`."""
        request = self.generate(prompt, *args, **options)
        if request.error:
            raise GenerationError(request.error)
        return request.text

    def logits(self, ids: Sequence[int], decode: int = 0) -> NDArray[np.float32]:
        """The logits after each token. The last `decode` of them run one at a time, and the others as a prompt."""
        self.session.check(ids)
        prompt, chunk = len(ids) - whole_number("decode", decode, 0, len(ids)), self.session.limits.chunk
        if not self._scheduler.idle:
            raise GenerationError("every slot is in use; let a request finish, or load the model with more of them")
        slot, logits = self._scheduler.idle[0], np.empty((len(ids), self.vocabulary), np.float32)
        slot.restart(0)
        while (start := slot.length) < len(ids):
            end = min(start + chunk, prompt) if start < prompt else start + 1
            (logits[start:end],) = self.session.feed({slot: ids[start:end]}, prompt=start < prompt)
        return logits

    def plan(self, sequences: int = 1, draft: int = 0, sampling: Sampling = GREEDY) -> ct.Plan:
        """What one decode step does. No weights are loaded."""
        return self.decoder.plan(self._step(sequences, draft, sampling))

    def prompt_plan(self, tokens: int | None = None) -> ct.Plan:
        """What one chunk of a prompt does."""
        count = self.session.limits.chunk if tokens is None else whole_number("tokens", tokens, 1)
        return self.session.read_plan(self.session.chunk_width(count))

    def warm_up(self, sampling: Sampling = GREEDY) -> None:
        """Load the weights, and compile the steps that requests with these settings are likely to need."""
        scheduler, session = self._scheduler, self.session
        session.warm_up()
        if self.drafter:
            self.drafter.warm_up()
        for lanes in sorted({self.decoder.lanes_for(count + 1) for count in range(self.parallel)}):
            self.decoder.warm_up(lanes, sampling)
            for depth in range(scheduler.depth + 1) if scheduler.pacer else [scheduler.depth]:
                scheduler.warm_up(self._step(lanes, depth, sampling))

    def _step(self, sequences: int, draft: int, sampling: Sampling) -> Step:
        lanes = self.decoder.lanes_for(whole_number("sequences", sequences, 1, self.parallel))
        depth = whole_number("draft", draft, 0, self.session.limits.snapshots - 1 if self.drafter else 0)
        return Step(lanes, depth, Sampler.serving([sampling], self.vocabulary), self.session.span(1))

"""Generates a reply and prints it."""

import json
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from crosstie.plugins.cli.options import note
from crosstie.plugins.generation import Engine, Request, Sampling


@dataclass(frozen=True)
class Replier:
    """With several sequences, each replies to the same prompt, and the first is streamed."""

    engine: Engine
    sampling: Sampling
    max_tokens: int | None
    stop: tuple[str, ...]
    ignore_eos: bool
    as_json: bool
    interrupted: threading.Event = field(default_factory=threading.Event)
    """Set it to end the reply between two steps."""

    def reply(self, prompt_ids: Sequence[int]) -> Request:
        first, *others = requests = [self._submit(prompt_ids, index) for index in range(self.engine.parallel)]
        try:
            while self.engine.busy and not self.interrupted.is_set():
                for update in self.engine.step():
                    if update.request is first and not self.as_json:
                        print(self._shown(update.text, update.ids), end="", flush=True)
        finally:
            if first.ids and not self.as_json:
                print(flush=True)
        for request in requests:
            if request.finish is None:
                self.engine.cancel(request)
        if self.as_json:
            sequences = {"sequences": list(map(_record, requests))} if others else {}
            print(json.dumps(_record(first) | sequences), flush=True)
            return first
        for number, request in enumerate(others, 2):
            print(f"\n[{number}] {self._shown(request.text, request.ids)}", flush=True)
        if first.finish == "length" and len(first.ids) != self.max_tokens:
            note(f"The reply filled the context of {self.engine.context:,} tokens; raise --ctx for more.")
        if sys.stderr.isatty():
            note(_summary(first))
        return first

    def _submit(self, prompt_ids: Sequence[int], index: int) -> Request:
        seed = self.sampling.seed
        sampling = replace(self.sampling, seed=None if seed is None else seed + index)
        return self.engine.submit(
            prompt_ids, max_tokens=self.max_tokens, sampling=sampling, stop=self.stop, ignore_eos=self.ignore_eos
        )

    def _shown(self, text: str, ids: Sequence[int]) -> str:
        if self.engine.tokenizer is None:
            return "".join(f"{token} " for token in ids)
        return text.translate(_TERMINAL_CONTROLS) if sys.stdout.isatty() else text


# A model's text must not drive the terminal.
_TERMINAL_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def _record(request: Request) -> dict[str, Any]:
    return {
        "prompt_ids": list(request.prompt_ids),
        "ids": list(request.ids),
        "text": request.text,
        "finish": request.finish,
        "stats": request.stats.as_dict(),
    }


def _summary(request: Request) -> str:
    stats = request.stats
    parts = [f"{stats.prompt_tokens} prompt tokens", f"{stats.tokens} generated"]
    if stats.decode_seconds:
        parts.append(f"{stats.decoded_tokens / stats.decode_seconds:.1f} tokens/s")
    if sum(stats.drafted):
        parts.append(f"{sum(stats.accepted) / sum(stats.drafted):.0%} of drafts accepted")
    return f"[{', '.join(parts)}]"

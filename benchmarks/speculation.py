"""What speculation gains and costs.

speculation.py text MODEL [--draft-model SMALL] [--drafts 3,auto]   speed-up over the chat and code prompts below
speculation.py steps MODEL                                          verify steps, rounds and sequences against one step
speculation.py snapshots MODEL                                      a verify step with each way of storing snapshots
"""

import argparse
import statistics
import time
from collections.abc import Sequence

import crosstie as ct
from crosstie.core.registry import registry
from crosstie.plugins.files import open_model
from crosstie.plugins.generation import Drafter, Engine, load

PROMPTS = {
    "chat": [
        "Explain in a few sentences why the sky is blue.",
        "Write a short email that asks a colleague to move a meeting to Friday.",
        "What are three good habits for sleeping well?",
    ],
    "code": [
        "Write a Python function that returns the nth Fibonacci number.",
        "Write a C function that reverses a string in place.",
        "Write a SQL query that lists the five customers with the most orders.",
    ],
}
DEPTH = 3


class Repeat(Drafter):
    """Drafts that cost nothing, so that a round is just its verify step."""

    name = "repeat"

    def __init__(self, *_: object) -> None:
        pass

    def attach(self, session: object) -> None:
        pass

    def propose(self, start, depth, choose) -> Sequence[ct.Tensor]:
        return [start.tokens] * depth


class Plugin:
    @ct.hookimpl
    def crosstie_drafters(self) -> list[type[Drafter]]:
        return [Repeat]


def text(options: argparse.Namespace) -> None:
    """The settings take turns, so that a change in the machine's speed falls on all alike."""
    file, drafts = open_model(options.model), [int(d) if d.isdigit() else d for d in options.drafts.split(",")]
    engines = {0: load(file, options.device, ctx=512)}
    draft_file = options.draft_model and open_model(options.draft_model)
    engines |= {draft: load(file, options.device, ctx=512, draft=draft, draft_model=draft_file) for draft in drafts}
    if file.tokenizer is None:
        raise ct.Error(f"{file.source} has no tokenizer")
    # A device with a queue would work on during the others' turns.
    turn = 4 if engines[0].devices[0].synchronous else options.tokens
    for kind in options.kinds.split(","):
        seconds, tokens = dict.fromkeys(engines, 0.0), 0
        for prompt in PROMPTS[kind]:
            ids = file.tokenizer.encode_chat([{"role": "user", "content": prompt}])
            replies = {draft: engine.submit(ids, options.tokens) for draft, engine in engines.items()}
            for length in [*range(turn, options.tokens, turn), options.tokens]:
                for draft, reply in replies.items():
                    while len(reply.ids) < length and not reply.finish:
                        engines[draft].step()
            tokens += replies[0].stats.decoded_tokens
            for draft, reply in replies.items():
                seconds[draft] += reply.stats.decode_seconds
                if reply.ids != replies[0].ids:
                    raise ct.Error(f"--draft {draft} changed the reply to {prompt!r}")
        for draft, spent in seconds.items():
            print(f"{kind}, --draft {draft}: {tokens / spent:.1f} tokens/s, {seconds[0] / spent:.3f}x", flush=True)
    for draft in drafts:
        stats = engines[draft].stats
        print(f"--draft {draft}: drafted {stats.drafted}, accepted", *(f"{share:.0%}" for share in stats.acceptance))


def step_seconds(engine: Engine, sequences: int, rounds: int) -> float:
    """The median time between steps, once they are queued one behind another."""
    requests = [engine.submit([index + 1] * 8, ignore_eos=True) for index in range(sequences)]
    while min(len(request.ids) for request in requests) < 2:
        engine.step()
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    for request in requests:
        engine.cancel(request)
    return statistics.median(times)


def steps(options: argparse.Namespace) -> None:
    file = open_model(options.model)
    plain = load(file, options.device, parallel=4)
    one, four = (step_seconds(plain, sequences, options.rounds) for sequences in (1, 4))
    print(f"1 token: {one * 1e3:.3f} ms, {1 / one:.1f} tokens/s")
    print(f"4 sequences: {four * 1e3:.3f} ms, {4 * one / four:.2f}x the tokens", flush=True)
    cases = {f"verifying {DEPTH + 1} tokens": {"drafter": "repeat"}}
    if plain.heads or options.draft_model:
        cases[f"{DEPTH} drafts and their check"] = {"draft_model": options.draft_model}
    for name, settings in cases.items():
        seconds = step_seconds(load(file, options.device, draft=DEPTH, **settings), 1, options.rounds)
        print(f"{name}: {seconds * 1e3:.3f} ms, {seconds / one:.2f}x the time", flush=True)


def snapshots(options: argparse.Namespace) -> None:
    file = open_model(options.model)
    for name, off in (("fused", ()), ("not fused", ("snapshots_into_cache",))):
        engine = load(file, options.device, ctx=1024, parallel=4, draft=DEPTH, drafter="repeat", rules_off=off)
        for sequences in (1, 4):
            seconds = step_seconds(engine, sequences, options.rounds)
            launches = engine.plan(sequences, DEPTH).summary()["launches"]
            print(f"{name}, {sequences} x {DEPTH + 1} tokens: {seconds * 1e3:.3f} ms, {launches} launches", flush=True)
    memories = [memory for block in engine.session.model.blocks for memory in block.mixer.memory if memory.recurrent]
    for shape in dict.fromkeys(memory.shape for memory in memories):
        strided_copies(engine.devices[0], shape, options.rounds)


def strided_copies(device: ct.Device, shape: tuple[int, ...], rounds: int) -> None:
    """One layer's snapshots of four sequences into its cache, by the pitched-copy path and by the general kernel."""
    latest, cache = (ct.zeros((4, kept, *shape), device=device) for kept in (DEPTH + 1, DEPTH + 2))
    copies = 16

    def store() -> None:
        for _ in range(copies):
            cache[:, : DEPTH + 1] = latest

    pitched = [ct.Disabled(frozenset({"op:copy", f"kernel:{name}"}), "timed apart") for name in ("pitched", "vector")]
    for disabled in ([], pitched):
        run, times = ct.jit(store, device, disable=disabled), []
        for _ in range(rounds):
            start = time.perf_counter()
            run.submit().result()
            times.append((time.perf_counter() - start) / copies)
        kernel = run.plan().splits[0].nodes[0].kernel
        print(f"copying 4 x {DEPTH + 1} x {list(shape)} by kernel {kernel}: {statistics.median(times) * 1e6:.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (text, steps, snapshots)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("--draft-model")
    parser.add_argument("--drafts", default="3,auto")
    parser.add_argument("--kinds", default=",".join(PROMPTS), choices=[*PROMPTS, ",".join(PROMPTS)])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    registry().register(Plugin())
    parts[options.part](options)


if __name__ == "__main__":
    try:
        main()
    except ct.Error as error:
        raise SystemExit(str(error)) from None

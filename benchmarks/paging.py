"""What the pool saves, and what a long prompt costs the sequences that are streaming.

usage: paging.py MODEL [--device cpu] [--clients 64] [--system 2000] [--streams 63] [--prompt 8192]
"""

import argparse
import itertools
import time

import numpy as np

from crosstie.plugins.generation import load

rng = np.random.default_rng(0)


def random_ids(engine, count):
    return rng.integers(0, engine.vocabulary, count).tolist()


def shared_system_prompt(engine, clients, length):
    system = random_ids(engine, length)
    requests = [engine.submit(system + random_ids(engine, 20), 8, ignore_eos=True) for _ in range(clients)]
    while not all(request.ids for request in requests):
        engine.step(prompts_first=True)
    print(
        f"{clients} clients with a system prompt of {length:,} tokens and 20 of their own hold "
        f"{engine.occupancy.in_use:,} tokens, where apart they would hold {clients * (length + 20):,}"
    )
    for request in requests:
        engine.cancel(request)


def longest_stall(engine, streams, length):
    requests = [engine.submit(random_ids(engine, 16), ignore_eos=True) for _ in range(streams)]
    while not all(request.ids for request in requests):
        engine.step(prompts_first=True)
    # The first turn may compile.
    for _ in range(2):
        newcomer, times = engine.submit(random_ids(engine, length), 4, ignore_eos=True), []
        while not newcomer.finish:
            if any(update.request is requests[0] for update in engine.step()):
                times.append(time.perf_counter())
    gaps = [1e3 * (later - earlier) for earlier, later in itertools.pairwise(times)]
    print(
        f"While a prompt of {length:,} tokens is read, {streams} streams wait {np.median(gaps):.0f} ms for a token "
        f"at the median, and {max(gaps):.0f} at worst"
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device")
    for name, default in dict(clients=64, system=2000, streams=63, prompt=8192).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    context, parallel = max(args.prompt, args.system) + 64, max(args.clients, args.streams + 1)
    engine = load(args.model, args.device, ctx=context, parallel=parallel, check=False)
    shared_system_prompt(engine, args.clients, args.system)
    longest_stall(engine, args.streams, args.prompt)


if __name__ == "__main__":
    main()

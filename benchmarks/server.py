"""Loads `crosstie serve` with many clients, a fifth of whose requests are cut off, and checks what comes back.

    python benchmarks/server.py MODEL [--clients 32] [--requests 500] [--tokens 64] [OPTIONS OF serve AND bench]

It fails if a finished reply differs from its solo run, or if a slot stays taken. It prints memory over time, and the
rate beside that of `crosstie bench --parallel 4`, which reads no prompts. The total rate counts prompt tokens too.
"""

import argparse
import contextlib
import functools
import http.client
import json
import random
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

CROSSTIE = [sys.executable, "-m", "crosstie"]
SLOTS = 4
PROMPTS = [
    *("The sky is blue because", "def fibonacci(n):", "Once upon a time,", "To bake bread, first"),
    *("The capital of France", "1, 2, 3, 5, 8,", "Dear Sir or Madam,", "A compiler is a program"),
    *("In the year 1969,", "SELECT name FROM", "The rules of chess", "篇一: 春天"),
]


@contextlib.contextmanager
def serving(model, options):
    """The server's process and address."""
    command = [*CROSSTIE, "serve", model, "--port", "0", "--parallel", str(SLOTS), *options]
    # A shell's background job ignores SIGINT, and so would the server.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        try:
            yield process, urlsplit(process.stdout.readline().strip() or sys.exit("the server did not start")).netloc
        finally:
            process.send_signal(signal.SIGINT)


def complete(address, prompt, tokens, stream=True, leave_after=None):
    """The greedy reply. None from a client that leaves: after some events of a stream, or else at once."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": stream}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        if leave_after is not None and not stream:
            return None
        with connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
            if not stream:
                return json.load(response)["choices"][0]["text"]
            pieces = []
            for line in response:
                if line.startswith(b"data: {"):
                    pieces.append(json.loads(line[6:])["choices"][0]["text"])
                if leave_after is not None and len(pieces) >= leave_after:
                    return None
            return "".join(pieces) if leave_after is None else None


def metrics(address):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    samples = (line.split() for line in lines if not line.startswith("#"))
    return {name.removeprefix("crosstie_"): float(value) for name, value in samples}


def resident_bytes(process):
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)]))


def load_test(process, address, clients, requests, tokens):
    rng, lengths = random.Random(0), (tokens // 2, tokens, tokens * 3 // 2)
    kinds = [(prompt, lengths[index % len(lengths)]) for index, prompt in enumerate(PROMPTS)]
    solo = {kind: complete(address, *kind) for kind in kinds}
    jobs = [
        (rng.choice(kinds), rng.random() < 0.75, rng.randrange(4) if index % 5 == 4 else None)
        for index in range(requests)
    ]
    before, start, replies, memory = metrics(address), time.perf_counter(), [], []
    with ThreadPoolExecutor(clients) as pool:
        for reply in pool.map(lambda job: complete(address, *job[0], *job[1:]), jobs):
            replies.append(reply)
            if len(replies) % max(requests // 5, 1) == 0:
                memory.append(resident_bytes(process))
    seconds, deadline = time.perf_counter() - start, time.monotonic() + 30
    while (after := metrics(address))["requests_running"] + after["requests_waiting"] and time.monotonic() < deadline:
        time.sleep(0.05)
    generated, prompted = (after[name] - before[name] for name in ("generated_tokens_total", "prompt_tokens_total"))
    return {
        "completed": sum(reply is not None for reply in replies),
        "disconnected": replies.count(None),
        "cancelled_by_server": int(after['requests_total{outcome="cancelled"}']),
        "different": sum(reply not in (None, solo[job[0]]) for reply, job in zip(replies, jobs, strict=True)),
        "slots_taken": int(after["requests_running"] + after["requests_waiting"]),
        "resident_bytes": memory,
        "generated_per_second": generated / seconds,
        "total_per_second": (generated + prompted) / seconds,
        "share_of_time_on_prompts": (after["prompt_seconds_total"] - before["prompt_seconds_total"]) / seconds,
    }


def bench_rate(model, tokens, options):
    command = [*CROSSTIE, "bench", model, "--parallel", str(SLOTS), "-p", "0", "-n", str(tokens), "--json", *options]
    return json.loads(subprocess.check_output(command))["tg"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name, default in (("--clients", 32), ("--requests", 500), ("--tokens", 64)):
        parser.add_argument(name, type=int, default=default)
    given, options = parser.parse_known_args()
    rates = [bench_rate(given.model, given.tokens, options)]
    with serving(given.model, options) as (process, address):
        result = load_test(process, address, given.clients, given.requests, given.tokens)
    rates.append(bench_rate(given.model, given.tokens, options))
    result["bench_before_and_after"], rate = rates, statistics.fmean(rates)
    result |= {f"{name}_over_bench": result[f"{name}_per_second"] / rate for name in ("generated", "total")}
    print(json.dumps(result, indent=1))
    sys.exit(bool(result["different"] or result["slots_taken"]))


if __name__ == "__main__":
    main()

"""Token rates of this checkout beside another's, such as the last release. Two processes take turns on one device.

usage: two_commits.py OTHER_CHECKOUT MODEL.gguf DEVICE [--depth N] [--prompt N] [--tokens N] [--rounds N]
Each figure is the median of the rounds, with the slowest and the fastest in brackets.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

TIMER = """
import json, sys
from crosstie.plugins.generation import bench, load
model, device, prompt, tokens, depth = json.loads(sys.argv[1])
engine = load(model, device, ctx=max(4096, depth + prompt + tokens + 2), strict=True, check=False)
for _ in sys.stdin:
    print(json.dumps(bench(engine, prompt, tokens, depth, repeats=1)), flush=True)
"""


def start(checkout, args):
    work = json.dumps([args.model, args.device, args.prompt, args.tokens, args.depth])
    paths = os.pathsep.join(filter(None, [str(checkout / "src"), os.environ.get("PYTHONPATH")]))
    command, pipe = [sys.executable, "-P", "-c", TIMER, work], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | {"PYTHONPATH": paths})


def turn(timer):
    print(file=timer.stdin, flush=True)
    return json.loads(timer.stdout.readline() or sys.exit("a checkout could not run the model"))


def take_turns(timers, rounds):
    return [[turn(timer) for timer in timers] for _ in range(rounds)]


def spread(rates):
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("model")
    parser.add_argument("device")
    for name, default in {"depth": 0, "prompt": 512, "tokens": 128, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if not (args.other / "src" / "crosstie").is_dir():
        sys.exit(f"{args.other} is not a checkout of crosstie")
    timers = [start(checkout.resolve(), args) for checkout in (Path(__file__).parents[1], args.other)]
    take_turns(timers, 1)  # To compile.
    rounds = take_turns(timers, args.rounds)
    for timer in timers:
        timer.communicate()
    for part, label in ("tg", "decode"), ("pp", "prompt"):
        if part in rounds[0][0]:
            here, there = (spread([each[part] for each in side]) for side in zip(*rounds, strict=True))
            print(f"{args.device} {Path(args.model).stem} {label}: {here} against {there}")


if __name__ == "__main__":
    main()

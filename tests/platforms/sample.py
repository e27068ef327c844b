"""What must work on every system. It needs only an installed crosstie, with the serve extra for `server`.

usage: python sample.py [--in-process] [--instructions NAME] [PART ...]
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import crosstie as ct
from crosstie.plugins.architectures.tiny import write_tiny
from crosstie.plugins.cli.main import main

CASES = (
    *("copy_moves_its_region_alone/size=4099,source=3,target=6", "too_large_an_allocation_is_refused"),
    *("function/function=exp,values=wide", "cast_rounds_ties_to_even", "reduce/n=1025", "gather", "top_k"),
    *("typed_function/functions=arithmetic", "typed_function/functions=erf,dtype=f64"),
    *("matmul/m=33,k=65,n=33", "softmax/n=4096", "rms_norm/n=37", "cached_attention/tokens=32", "linear/dtype=f16"),
)
QUANTISED_CASES = (
    *("linear/dtype=Q4_K", "linear/dtype=Q4_K,rows=64", "linear/dtype=Q8_0,rows=3,n=37,k=96"),
    *("linear/dtype=Q4_0,rows=4", "linear/dtype=Q6_K,rows=4", "linear/dtype=IQ4_XS,rows=4"),
)
CROSSTIE = (sys.executable, "-m", "crosstie")


def json_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main([*map(str, arguments), "--json"])
        except SystemExit as ending:
            assert not ending.code, output.getvalue()
    return json.loads(output.getvalue())


def passes(cases):
    """A case that is declined, or not run, would leave the status at 0."""
    certificate = folder / "certificate.json"
    workers = "--in-process" if given.in_process else "--jobs=1"
    json_of("conform", "--device=cpu", workers, "--timeout=200", "--out", certificate, *(f"--case={c}" for c in cases))
    outcomes = {each["case"]: each["outcome"] for each in json.loads(certificate.read_bytes())["results"]}
    assert all(outcomes.get(case) == "pass" for case in cases), outcomes


def suite():
    passes(CASES)


def quantised():
    passes(QUANTISED_CASES)


def model():
    run = ("run", tiny, "--ids=1,2,3,4,5,6", "-n4", "--temp=0", "--ctx=32", "--ignore-eos", "--no-check")
    found, expected = (json_of(*run, "--device", device)["ids"] for device in ("cpu", "reference"))
    assert len(found) == 4 and found == expected, (found, expected)


def commands():
    assert any(each["name"] == "cpu:0" and each["memory_bytes"] > 0 for each in json_of("devices"))
    assert json_of("plan", tiny, "--device=cpu", "--ctx=32")["layers"] == ["cpu:0"]
    measured = json_of("bench", tiny, "--device=cpu", "--ctx=32", "-p6", "-n2", "-r1", "--no-check")
    assert measured["tg"] > 0 and measured["peak_bytes"] > 0
    told = subprocess.run([*CROSSTIE, "plan", tiny, "--device=cpu"], stdin=subprocess.DEVNULL, capture_output=True)
    assert tiny.name in told.stdout.decode("utf-8"), told


def server():
    command = [*CROSSTIE, "serve", tiny, "--device=cpu", "--ctx=32", "--port=0", "--no-check"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        try:
            said = ""
            while not (address := re.search(r"http://[\d.]+:\d+", said)):
                said += (line := process.stdout.readline())
                assert line, said
            body = json.dumps({"model": tiny.stem, "prompt": "héllo", "max_tokens": 3, "temperature": 0}).encode()
            request = urllib.request.Request(f"{address[0]}/v1/completions", body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200) as reply:
                assert json.load(reply)["usage"]["completion_tokens"] > 0
        finally:
            process.kill()


if __name__ == "__main__":
    parts = {each.__name__: each for each in (suite, quantised, model, commands, server)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--in-process", action="store_true", help="start no workers")
    parser.add_argument("--instructions", help="the set that cpu must have chosen")
    given, cpu = parser.parse_args(), ct.find_device("cpu")
    print(f"{sys.platform}, {cpu.info.description}, {cpu.instructions.name}, {cpu.threads} threads", flush=True)
    assert given.instructions in (None, cpu.instructions.name)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        tiny = write_tiny(folder / "tiny 模型.gguf", "llama", "Q8_0", tokenizer=True, layers=1)
        for part in given.parts:
            started = time.monotonic()
            parts[part]()
            print(f"  {part} passed in {time.monotonic() - started:.0f} s", flush=True)

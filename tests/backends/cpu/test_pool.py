import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.cpu import pool as pool_module
from crosstie.backends.cpu.compiler import Compiler, Symbol
from crosstie.backends.cpu.device import CpuDevice
from crosstie.backends.cpu.pool import Pool, Steps
from crosstie.backends.cpu.processor import INSTRUCTIONS
from crosstie.backends.cpu.steps import PARALLEL_COST, Step
from crosstie.core.contract.device import Buffer

# Each item reads another item's result from the step before, so a step that starts early gives a wrong count.
RELAY = Symbol(
    "relay",
    '#include "step.h"',
    "KERNEL(relay, i64 *, i64) { for (i64 i = begin; i < end; i++) a[1][i] += a[0][*p - 1 - i] + 1; }",
)


def new_pool(threads):
    return Pool(threads, Compiler(INSTRUCTIONS[-1], 1), lambda nbytes: Buffer(nbytes, np.empty(nbytes, np.uint8)))


def relay(pool, items, length=40):
    """An executable, and the check that it ran each item of each step once, in order."""
    rows = np.zeros((length + 1, items), np.int64)
    steps = [
        Step(RELAY, [rows[i].ctypes.data, rows[i + 1].ctypes.data], [items], items, PARALLEL_COST * (i % 5))
        for i in range(length)
    ]

    def check():
        np.testing.assert_array_equal(rows, np.arange(length + 1)[:, None].repeat(items, axis=1))
        rows[:] = 0

    return Steps(pool, [steps[:1], [], steps[1:]], rows), check


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_every_item_runs_once_and_steps_keep_their_order(threads):
    pool = new_pool(threads)
    for items in (1, 2, 5, 64, 5003):
        steps, check = relay(pool, items)
        for _ in range(30):
            steps.launch()
            check()


def test_a_launch_that_comes_back_to_python_goes_on_where_it_stopped(monkeypatch):
    monkeypatch.setattr(pool_module, "PATIENCE_SECONDS", 0.0)
    steps, check = relay(new_pool(2), 100)
    seconds = steps.profile()
    check()
    assert seconds[0] > 0 and seconds[1] == 0 and seconds[2] > 0


def test_python_threads_take_turns():
    pool = new_pool(2)

    def repeat(items):
        steps, check = relay(pool, items)
        for _ in range(100):
            steps.launch()
            check()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, (50, 300, 301, 2000)))


def test_idle_threads_sleep_and_wake():
    steps, check = relay(new_pool(3), 1000)
    steps.launch()
    check()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05
    steps.launch()
    check()


def test_the_bits_do_not_depend_on_the_threads():
    rng = np.random.default_rng(0)
    weights, cache = ct.constant(rng.normal(size=(384, 96)), "f16"), rng.normal(size=(1, 200, 3, 64)).astype("f2")

    def step(x, cache):
        q = ct.linear(x, weights).reshape(1, -1, 6, 64)
        return ct.cached_attention(q, cache, cache, [0], np.arange(200 - q.shape[1], 200)[None])

    devices = CpuDevice(threads=1), CpuDevice(threads=5)
    for rows in (2, 100):
        x = rng.normal(0, 0.1, (rows, 96)).astype(np.float32)
        np.testing.assert_array_equal(*(np.asarray(ct.jit(step, d, certified=False)(x, cache)) for d in devices))


def output_of(script):
    opening = """
        import os, signal, threading, time
        from tests.backends.cpu.test_pool import *
        pool = new_pool(2)
        steps, check = relay(pool, 1000)
        steps.launch(), check()
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(opening) + textwrap.dedent(script)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60, check=True).stdout


def test_a_child_forked_during_a_launch_has_threads_of_its_own():
    script = """
        busy, _ = relay(pool, 200_000)
        threading.Thread(target=lambda: [busy.launch() for _ in iter(int, 1)], daemon=True).start()
        time.sleep(0.05)
        if os.fork() == 0:
            steps.launch(), check()
            os._exit(len(os.listdir("/proc/self/task")))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """
    assert output_of(script) == "2\n"


def test_ctrl_c_ends_a_long_launch_and_the_pool_still_works():
    script = """
        nap = Symbol("nap", "int usleep(unsigned);", "void nap(void) { usleep(20000); }")
        long = Steps(pool, [[Step(nap, [], [], 2, PARALLEL_COST)] * 10_000], None)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            long.launch()
        except KeyboardInterrupt:
            steps.launch(), check()
            print("stopped")
    """
    assert output_of(script) == "stopped\n"

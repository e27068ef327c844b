"""Forks, interrupts and pickles."""

import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core.runtime.queues import queue_of
from tests.support.devices import on_devices


@ct.jit(device="reference")
def decorated(x):
    return x + 1


def plain(x):
    return ct.cumulative_sum(x)


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()), daemon=True)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


class Stalling(ReferenceDevice):
    """The first launch stays under way until it is told to go on."""

    def __init__(self):
        super().__init__("stalling")
        self.entered, self.go_on = threading.Event(), threading.Event()

    def bind(self, node, partition):
        run = super().bind(node, partition)

        def stalled():
            if not self.entered.is_set():
                self.entered.set()
                self.go_on.wait()
            run()

        return stalled


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_another_threads_step_works_and_distrusts_what_that_wrote():
    device = Stalling()
    run, state = ct.jit(lambda x: x.__iadd__(1), device), ct.zeros(2, device=device)

    def child():
        with pytest.raises(ct.DeviceError, match="forked"):
            state.tolist()
        return run(ct.ones(2, device=device)).tolist()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run, state)
        try:
            assert device.entered.wait(60)
            assert in_a_fork(child) == [2, 2]
        finally:
            device.go_on.set()
    assert state.tolist() == [1, 1]


@on_devices("cpu", slow=["opencl", "vulkan", "openvino"])
def test_a_forked_child_works_or_is_told_to_spawn(device):
    script = f"""if True:
        import os, signal, sys, crosstie as ct
        run, x = ct.jit(lambda x: x + 1, "{device}"), ct.ones(1, device="{device}")
        run(x).tolist()
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(60)
        try:
            print(run(x).tolist())
        except ct.DeviceUnavailable as error:
            print(error)
        sys.stdout.flush()
        os._exit(0)
    """
    said = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert ("[2.0]" if ct.find_device(device).survives_fork else '"spawn"') in said


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_leaves_the_device_free_for_other_threads():
    """Python sees a signal when a function is entered, and when a C function returns."""
    device = ReferenceDevice()
    run, lock = ct.jit(lambda x: x + 1, device), queue_of(device).lock

    def work():
        return run(ct.full(2, 1.0, device=device)).tolist(), run.submit(ct.asarray([1.0, 2], device=device)).result()

    def is_free():
        return lock.acquire(blocking=False) and not lock.release()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_name != "__del__" and next(events) == moment:
            raise KeyboardInterrupt

    work()
    with ThreadPoolExecutor(1) as other:
        for moment in itertools.count():
            events = itertools.count()
            try:
                sys.setprofile(interrupt)
                work()
                sys.setprofile(None)
                if next(events) <= moment:
                    break
            except KeyboardInterrupt:
                assert other.submit(is_free).result(), moment
    assert moment > 50 and work()[0] == [2, 2]


def test_a_compiled_function_pickles_with_its_options():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(ct.jit(plain, "reference")))(np.ones(2)).tolist() == [1, 2]
    refusing = ct.jit(plain, "reference", strict=True, disable=[ct.Disabled(frozenset({"op:cumsum"}), "by hand")])
    with pytest.raises(ct.PlanError, match="by hand"):
        pickle.loads(pickle.dumps(refusing))(np.ones(2))
    with pytest.raises(pickle.PicklingError, match="would not find by name"):
        pickle.dumps(ct.jit(plain, ReferenceDevice()))

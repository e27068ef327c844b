"""Runs jobs in worker processes, so that a crash or a hang costs one case."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, TypeVar

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import parse
from crosstie.conformance.harness.launching import NO_REPLAY
from crosstie.conformance.harness.peers import fingerprint
from crosstie.conformance.running.execution import Execution, Interrupted, Job, Risk, settle, with_outcome
from crosstie.core.contract.certificates import FAILURES, Check, Result
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceUnavailable
from crosstie.core.system import children

Opener = str | Callable[[], Device]
"""How a worker gets the device: by its name, or from a function that can be pickled."""
Item = TypeVar("Item")
Answer = TypeVar("Answer")

_WORKER = "crosstie.conformance.running.worker"
_WORKER_DEFAULTS = {
    "OPENBLAS_NUM_THREADS": "1",
    # The oracle makes many large temporaries. Left alone, glibc would ask the system for each one's pages afresh.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_START_SECONDS = 120
_EXIT_SECONDS = 5
_FATAL_BEFORE_AVOIDING = {"timeout": 3, "crash": 12}


class CannotReopen(DeviceUnavailable):
    """A worker could not open the same device."""


class _Stopped(Exception):
    def __init__(self, outcome: str, message: str) -> None:
        self.outcome, self.message = outcome, message


class Worker:
    """Runs jobs in this process, for a device that no other can open. It survives only what raises."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.fatal: list[Check] = []
        self._risk = Risk(None, "")

    def _results(self, job: Job) -> Iterator[Result]:
        if not settle(self.device):
            raise _Stopped("not run", "the device was lost in an earlier case")
        try:
            yield from Execution(self.device, job, lambda risk: setattr(self, "_risk", risk)).results()
        except Interrupted as error:
            raise _Stopped("crash", str(error)) from None

    def close(self) -> None:
        pass

    def _avoided(self) -> tuple[frozenset[str], ...]:
        groups: dict[tuple[str, ...], list[frozenset[str]]] = {}
        for tags, outcome in list(self.fatal):
            key = (outcome, *(tag for tag in tags.split() if tag.startswith(("op:", "kernel:"))))
            groups.setdefault(key, []).append(frozenset(tags.split()))
        often = (
            found for key, found in groups.items() if len(key) > 1 and len(found) >= _FATAL_BEFORE_AVOIDING[key[0]]
        )
        return tuple(frozenset.intersection(*found) for found in often)

    def run(self, job: Job, avoiding: bool = True) -> list[Result]:
        """A result for every case of the job, whatever happens."""
        done: dict[str, Result] = {}
        job = replace(job, avoid=self._avoided()) if avoiding and not job.so_far else job
        self._risk = Risk(None, "")
        try:
            for result in self._results(job):
                done[result.case], self._risk = result, Risk(None, "")
        except _Stopped as stop:
            left = [case for case in job.cases if case not in done]
            done |= {result.case: result for result in self._recover(job, left, stop, avoiding)}
        left = [case for case in job.cases if case not in done]
        return [*done.values(), *(self.run(replace(job, cases=tuple(left)), avoiding) if left else ())]

    def _recover(self, job: Job, left: list[str], stop: _Stopped, avoiding: bool) -> list[Result]:
        result, tags, following = self._risk
        if result is None and len(job.cases) > 1:
            results = [each for case in left for each in self.run(replace(job, cases=(case,)), avoiding)]
            if (
                stop.outcome == "crash"
                and results
                and not any(each.outcome in (*FAILURES, "not run") for each in results)
            ):
                blamed = tags if "op:" in tags else " ".join(NO_REPLAY)
                message = f"it crashed among {len(left) - 1} other cases, but none does alone: {stop.message}"
                results[0] = with_outcome(results[0], "flaky", message, [Check(blamed, "flaky")])
            return results
        if not left:
            return []
        result = result or Result(left[0], parse(left[0]).feature, "not run")
        kernel = ":".join(tag.partition(":")[2] for tag in reversed(tags.split()) if tag.startswith(("op:", "kernel:")))
        checks = [Check(tags, stop.outcome)] if tags and stop.outcome in FAILURES else []
        self.fatal += checks
        result = with_outcome(result, stop.outcome, f"[{kernel}] {stop.message}" if kernel else stop.message, checks)
        if following:
            return self.run(replace(job, cases=(result.case,), so_far=result, first_variant=following), avoiding)
        return [result]


class ProcessWorker(Worker):
    """Runs jobs in a child, and replaces it when it dies. The child never imports the user's script.

    With `linger`, the child ends by itself once it has had no job for that many seconds.
    """

    def __init__(self, device: Device, opener: Opener, timeout: float, linger: float | None = None) -> None:
        super().__init__(device)
        self._opener, self._timeout, self._linger = opener, timeout, linger
        self._last_used = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def _start(self) -> None:
        if self._closed:
            raise DeviceUnavailable("the run was stopped")
        environment = {**_WORKER_DEFAULTS, **os.environ, "CROSSTIE_CHECK": "0"}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process, self._connection = children.start(_WORKER, environment, self._log)
        except OSError as error:
            raise CannotReopen(f"a worker process for {self.device} cannot be started: {error}") from None
        try:
            self._send((self._opener, self._linger))
            kind, found = self._receive(_START_SECONDS)
        except _Stopped as stop:
            kind, found = "unavailable", stop.message
        if (kind, found) != ("ready", fingerprint(self.device)):
            self._kill()
            reason = found if kind == "unavailable" else f"it found {found[2]} instead"
            raise CannotReopen(f"a worker process cannot open {self.device}: {reason}")

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def _receive(self, seconds: float) -> tuple[str, Any]:
        try:
            if self._connection.poll(seconds):
                kind, value = self._connection.recv()
                return kind, value
        except (EOFError, OSError):
            raise self._ended() from None
        self._kill()
        raise _Stopped("timeout", f"no answer in {seconds:g} s")

    def _ended(self) -> _Stopped:
        """How the child ended by itself, with its last words."""
        process = self._process
        if process is None:
            return _Stopped("not run", "the run was stopped")
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        status = process.returncode
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2**14, 0))
        log = self._log.read().decode(errors="replace").replace("Windows fatal exception", "Fatal Python error")
        before, _, stack = log.partition("Fatal Python error")
        self._kill()
        if children.killed_from_outside(status):
            return _Stopped("not run", "its worker was killed from outside, perhaps because the host ran out of memory")
        frames = [
            re.split(r"[/\\]", line.strip())[-1].replace('"', "") for line in stack.splitlines() if "File " in line
        ]
        ending = signal.strsignal(-status) if (status or 0) < 0 else f"the worker exited with status {status}"
        return _Stopped(
            "crash", "; ".join([str(ending), *map(str.strip, before.strip().splitlines()[-2:]), *frames[:1]])
        )

    def _kill(self) -> None:
        """End the child, and any compiler that it started."""
        process, self._process = self._process, None
        if process:
            children.kill(process)
            self._connection.close()
            self._log.close()

    def _results(self, job: Job) -> Iterator[Result]:
        if self._linger and time.monotonic() - self._last_used > self._linger / 2:
            # It may be about to end, which must not be taken for a crash.
            self._kill()
        if self._process is None:
            self._start()
        self._send(job)
        problem: Exception | None = None
        while True:
            # A batch compiles many kernels at once.
            kind, value = self._receive(self._timeout * (2 if self._risk.result is None else 1))
            if kind == "risk":
                self._risk = value
            elif kind == "result":
                yield value
            elif kind != "done":
                problem = UsageError(value) if kind == "misuse" else _Stopped("crash", value)
            else:
                self._last_used = time.monotonic()
                if not value:
                    self._kill()
                if problem:
                    raise problem
                return

    def close(self) -> None:
        self._closed = True
        self._kill()


class Pool:
    """Workers for one device."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._threads = ThreadPoolExecutor(len(workers)) if len(workers) > 1 else None
        for worker in self._workers:
            worker.fatal = self._workers[0].fatal
            self._idle.put(worker)

    @staticmethod
    def of(device: Device, opener: Opener | None, count: int, timeout: float) -> "Pool":
        """Without an opener there is one worker, in this process."""
        return Pool([ProcessWorker(device, opener, timeout) for _ in range(count)] if opener else [Worker(device)])

    def __len__(self) -> int:
        return len(self._workers)

    def map(self, function: Callable[[Worker, Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """Call the function on each item with an idle worker, and give the answers as they come."""

        def call(item: Item) -> Answer:
            worker = self._idle.get()
            try:
                return function(worker, item)
            finally:
                self._idle.put(worker)

        if self._threads is None:
            return map(call, items)
        return (future.result() for future in as_completed([self._threads.submit(call, item) for item in items]))

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

"""A child process with a connection to its parent, which may crash and must leave nothing behind."""

import contextlib
import ctypes
import faulthandler
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import IO, Any

import psutil

if sys.platform == "win32":
    Connection = multiprocessing.connection.PipeConnection
else:
    Connection = multiprocessing.connection.Connection

_NO_CRASH_DIALOGS = 0x0003


def start(module: str, environment: Mapping[str, str], log: IO[bytes]) -> "tuple[subprocess.Popen[bytes], Connection]":
    """Run a module that calls `join_parent`. Ctrl-C at the terminal does not reach it."""
    ours, theirs = multiprocessing.connection.Pipe()
    with theirs:
        handle = theirs.fileno()
        options: dict[str, Any]
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
            options = {"startupinfo": inherited, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        else:
            options = {"pass_fds": [handle], "process_group": 0}
        command = [sys.executable or "", "-P", "-m", module, str(handle), str(os.getpid())]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, **options)
    return child, ours


def kill(child: "subprocess.Popen[bytes]") -> None:
    """End it, and whatever it started."""
    if sys.platform == "win32":
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(child.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        child.kill()
    else:
        # macOS answers that it is not permitted when all of the group have already ended.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def killed_from_outside(status: int | None) -> bool:
    return sys.platform != "win32" and status == -signal.SIGKILL


def join_parent() -> "Connection":
    """In the child. From here on a crash leaves its stack, but no core file or dialog, and it ends with its parent."""
    handle, parent = map(int, sys.argv[1:])
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_CRASH_DIALOGS)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    return Connection(handle)


def _end_with(parent: int) -> None:
    # Windows gives an orphan no new parent.
    while psutil.pid_exists(parent) if sys.platform == "win32" else os.getppid() == parent:
        time.sleep(1)
    os._exit(1)

"""The process in which cases run. It talks to its supervisor over the socket whose number is its argument."""

import faulthandler
import os
import resource
import sys
import threading
import time
from multiprocessing.connection import Connection

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.peers import fingerprint
from crosstie.conformance.running.execution import Execution, Interrupted, settle
from crosstie.core.registry import find_device


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(connection: Connection) -> None:
    try:
        source, linger = connection.recv()
        device = find_device(source) if isinstance(source, str) else source()
    except Exception as error:
        connection.send(("unavailable", str(error)))
        return
    connection.send(("ready", fingerprint(device)))
    while connection.poll(linger) and (job := connection.recv()):
        try:
            for result in Execution(device, job, lambda risk: connection.send(("risk", risk))).results():
                connection.send(("result", result))
        except Interrupted as error:
            connection.send(("interrupted", str(error)))
        except UsageError as error:
            connection.send(("misuse", str(error)))
        connection.send(("done", settle(device)))


if __name__ == "__main__":
    # A crash is an expected outcome here: it should leave its stack, and no core file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    serve(Connection(int(sys.argv[1])))

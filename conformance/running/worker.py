"""The process in which cases run, for a supervisor."""

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.peers import fingerprint
from crosstie.conformance.running.execution import Execution, Interrupted, settle
from crosstie.core.registry import find_device
from crosstie.core.system import children


def serve(connection: children.Connection) -> None:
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
    serve(children.join_parent())

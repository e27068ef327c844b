"""The `crosstie` command. It takes over Ctrl-C before it imports anything slow."""

import os
import signal
import sys

_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def report_unraisable(report: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that is raised in a finaliser, and would carry on.
        if report.exc_type is KeyboardInterrupt:
            os._exit(_INTERRUPTED)
        sys.__unraisablehook__(report)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = report_unraisable
    try:
        try:
            from crosstie.plugins.cli.main import main as run

            run()
        finally:
            if signal.getsignal(signal.SIGINT) is interrupt:
                signal.signal(signal.SIGINT, lambda number, frame: os._exit(_INTERRUPTED))
    except BaseException:
        # Libraries turn the interrupt into other errors, such as an ImportError.
        if interrupted:
            sys.exit(_INTERRUPTED)
        raise


if __name__ == "__main__":
    main()

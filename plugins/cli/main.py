"""Dispatches to the subcommands that plugins offer. Only the one that runs is imported."""

import atexit
import gc
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import crosstie as ct
from crosstie.core.hooks import Command
from crosstie.core.registry import registry
from crosstie.core.system import use_utf8_streams

_FAILED, _MISUSED = 1, 2
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, and exit with its status."""
    if arguments is None:
        _set_up_process()
    try:
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        finally:
            sys.stdout.flush()
    except ct.Error as error:
        _fail(str(error), _FAILED)
    except MemoryError:
        _fail("the host ran out of memory; close other programs, or use a smaller model or context", _FAILED)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_FAILED)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), _FAILED)


def _set_up_process() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed when the process began
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    use_utf8_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Imports and plans make many objects that last. The collector would search them over and over, and again at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _fail(message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _dispatch(arguments: list[str]) -> None:
    commands: dict[str, Command] = {command.name: command for command in registry().collect("crosstie_commands")}
    name = arguments[0] if arguments else "--help"
    if name in commands:
        _run(commands[name], arguments[1:])
    elif name in ("--help", "-h", "help"):
        print(_usage(commands))
    elif name == "--version":
        print(f"crosstie {version('crosstie')}")
    else:
        _fail(f"there is no command {name!r}; the commands are {', '.join(sorted(commands))}", _MISUSED)


def _run(command: Command, arguments: list[str]) -> None:
    import typer

    try:
        function = pkgutil.resolve_name(command.function)
    except ImportError as error:
        raise ct.Error(f"the command {command.name} cannot be loaded: {error}") from None
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(command.name, context_settings={"help_option_names": ["-h", "--help"]})(function)
    typer.main.get_command(app).main(arguments, prog_name=f"crosstie {command.name}")


def _usage(commands: Mapping[str, Command]) -> str:
    width = max(map(len, commands), default=0)
    rows = "".join(f"  {name:{width}}  {commands[name].summary}\n" for name in sorted(commands))
    return (
        f"Usage: crosstie COMMAND [ARGUMENTS]\n\n  {ct.__doc__}\n\nCommands:\n{rows}\n"
        "`crosstie COMMAND --help` describes a command, and `crosstie --version` gives the version."
    )

"""What needs a process of its own: signals, pipes and terminals."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

NOTE = b"The model was trained for 256 tokens, so its text may be poor beyond them.\n"


def start(model, *arguments, **streams):
    command = [sys.executable, "-m", "crosstie", "run", model, "--device", "reference", "--ignore-eos", *arguments]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*command, "--ctx", "2000"], **pipes | streams)


def test_ctrl_c_stops_a_reply_quietly(model):
    with start(model, "hello") as process:
        process.stdout.read(4)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == (NOTE, 128 + signal.SIGINT)


def test_a_reader_that_leaves_stops_it_quietly(model):
    with start(model, "hello") as process:
        process.stdout.read(4)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(30)) == (NOTE, 1)


def test_it_runs_with_its_standard_streams_closed(model):
    command = [sys.executable, "-m", "crosstie", "run", model, "-", "--device", "reference", "-n", "1"]
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command]).returncode == 0


def test_at_a_terminal_ctrl_c_ends_the_reply_and_the_chat_goes_on(model):
    ours, theirs = pty.openpty()

    def read_until(done):
        seen = b""
        while not done(seen):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    process = start(model, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        read_until(lambda seen: b"> " in seen)
        for _ in range(2):
            os.write(ours, b"hello\n")
            read_until(lambda seen: len(seen.decode(errors="ignore").partition("hello\r\n")[2]) > 20)
            process.send_signal(signal.SIGINT)
            read_until(lambda seen: b"tokens/s]" in seen and b"> " in seen.rpartition(b"tokens/s]")[2])
        os.write(ours, b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


INTERRUPTING = """
import atexit, runpy, signal, sys

class Finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def disguised():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError("as numpy's extension reports it")

def plain():
    signal.raise_signal(signal.SIGINT)

sys.addaudithook(lambda event, details: event == "import" and details[0] == "numpy" and {})
runpy.run_module("crosstie", run_name="__main__")
"""


@pytest.mark.parametrize("moment", ["plain()", "disguised()", "Finaliser()", "atexit.register(plain)"])
def test_ctrl_c_is_quiet_from_the_first_import_to_the_exit(moment):
    result = subprocess.run([sys.executable, "-c", INTERRUPTING.format(moment), "--version"], capture_output=True)
    assert (result.stderr, result.returncode) == (b"", 128 + signal.SIGINT)

"""Lets Python under wine compile with Linux's zig. Windows's zig does not run there, and wine cannot wait for Linux's.

python relay.py FOLDER ARGUMENTS...           under wine, as CC: leaves a request in FOLDER, and waits for its answer
python relay.py FOLDER --serve COMMAND...     on Linux: runs COMMAND with each request's arguments, until FOLDER goes
"""

import json
import os
import subprocess
import sys
import time

POLL_SECONDS = 0.02


def publish(path, value):
    with open(f"{path}.draft", "w") as file:
        json.dump(value, file)
    os.rename(f"{path}.draft", path)


def take(path):
    with open(path) as file:
        value = json.load(file)
    os.remove(path)
    return value


def ask(folder, arguments):
    # Wine shows Linux's root as drive Z.
    arguments = [each[2:].replace("\\", "/") if each[:2].upper() == "Z:" else each for each in arguments]
    name = os.path.join(folder, os.urandom(8).hex())
    publish(f"{name}.request", arguments)
    while not os.path.exists(f"{name}.answer"):
        time.sleep(POLL_SECONDS)
    status, output, errors = take(f"{name}.answer")
    print(output, end="")
    print(errors, end="", file=sys.stderr)
    sys.exit(status)


def serve(folder, command):
    while os.path.isdir(folder):
        for path in (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".request")):
            done = subprocess.run([*command, *take(path)], capture_output=True, text=True, cwd=folder)
            publish(path.removesuffix(".request") + ".answer", [done.returncode, done.stdout, done.stderr])
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    if sys.argv[2] == "--serve":
        serve(sys.argv[1], sys.argv[3:])
    else:
        ask(sys.argv[1], sys.argv[2:])

"""Building shared libraries with no system headers or start-up code, and loading them."""

import _ctypes
import contextlib
import ctypes
import functools
import shlex
import sys
import tempfile
import time
import weakref
from pathlib import Path

SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
LIBRARY_SUFFIX = {"linux": ".so", "windows": ".dll", "macos": ".dylib"}
LIBRARY_FLAGS = {
    "linux": ("-nostdlib", "-Wl,-Bsymbolic"),
    "windows": (
        *("-nostdlib", "-Wl,--export-all-symbols", "-lkernel32"),
        *(f"-lapi-ms-win-crt-{part}-l1-1-0" for part in ("math", "string", "private")),
    ),
    "macos": ("-nostdlib", "-lSystem"),
}
"""For each system. Calls into the C library go to the one that Python has loaded."""
_ABANDONED_SECONDS = 600


def split_command(text: str) -> list[str]:
    """As a shell does. On Windows a backslash is part of a path."""
    return shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)


def library_linked_to(module_file: str, windows_name: str) -> ctypes.CDLL:
    """The functions of a library that a loaded extension module calls. Only Windows does not find them through it."""
    return ctypes.CDLL(windows_name if sys.platform == "win32" else module_file)


@functools.cache
def _folder_of_loaded_libraries() -> Path:
    """Windows cannot delete a library that is loaded, so each process clears away what ended ones have left."""
    folder = Path(tempfile.gettempdir(), "crosstie-libraries")
    folder.mkdir(exist_ok=True)
    for path in folder.glob("*.dll"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    return folder


def load_library(binary: bytes) -> ctypes.CDLL:
    """A private copy, which no other process can change or remove. It is unloaded with its last reference."""
    if sys.platform == "win32":
        with tempfile.NamedTemporaryFile(suffix=".dll", dir=_folder_of_loaded_libraries(), delete=False) as file:
            file.write(binary)
        library, unload = ctypes.CDLL(file.name), _ctypes.FreeLibrary
    else:
        with tempfile.NamedTemporaryFile(prefix="crosstie-", suffix=LIBRARY_SUFFIX[SYSTEM]) as file:
            file.write(binary)
            file.flush()
            library, unload = ctypes.CDLL(file.name), _ctypes.dlclose
    weakref.finalize(library, unload, library._handle).atexit = False
    return library

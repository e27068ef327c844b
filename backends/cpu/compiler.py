"""Turns C into addresses in this process, through the cache on disk."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from crosstie import DeviceError, DeviceUnavailable
from crosstie.backends import cache, progress, system
from crosstie.backends.cpu.processor import Instructions

KERNELS = Path(__file__).parent / "kernels"
FLAGS = (
    *("-O2", "-g0", "-std=gnu11", "-shared", "-fPIC", "-nostdinc"),
    *("-fno-stack-protector", "-fno-math-errno", "-fno-trapping-math"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
)
_LIBRARIES, _INDEX = "cpu-1", "cpu-index-1"
_BODIES_PER_PROCESS = 8
MAX_LOADED = 512
"""Symbols that stay loaded though no executable uses them. Each library costs the process several mappings."""


class Symbol(NamedTuple):
    """A name that `prelude` and `body` define between them. Bodies with one prelude are compiled together."""

    name: str
    prelude: str
    body: str = ""


class Address(int):
    """Where a symbol is. Its library stays loaded for as long as this lives."""

    library: ctypes.CDLL


def tuned(file: str, name: str) -> Symbol:
    return Symbol(name, f'#include "{file}"')


def _find_command() -> tuple[list[str], str]:
    """The compiler, and its version."""
    if chosen := os.environ.get("CC", "").strip():
        try:
            command = system.split_command(chosen)
            with tempfile.TemporaryDirectory(prefix="crosstie-") as folder:
                # Even for this, zig writes an empty object file.
                question = [*command, "--version", "-o", str(Path(folder, "unused"))]
                version = subprocess.run(question, capture_output=True, errors="replace", check=True).stdout
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise DeviceUnavailable(
                f"CC is {chosen!r}, which does not run ({error}); unset it to use ziglang"
            ) from None
        # gcc leaves most loops scalar at -O2.
        vectorise = [] if "clang" in version else ["-ftree-vectorize", "-fvect-cost-model=dynamic"]
        return [*command, *vectorise], version.partition("\n")[0]
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise DeviceUnavailable("it needs a C compiler: `pip install ziglang`, or set CC")
    # By default zig builds for the very processor that it runs on, but other machines may share the cache.
    command = [str(Path(package.origin).with_name("zig")), "cc", "-mcpu=baseline"]
    return command, f"ziglang {importlib.metadata.version('ziglang')}"


class Compiler:
    """With a `CC` that builds for another system, `target` names it, and only `build` is of use."""

    def __init__(self, instructions: Instructions, processes: int, target: str = system.SYSTEM) -> None:
        self._command, self.version = _find_command()
        self._flags = [*FLAGS, *system.LIBRARY_FLAGS[target], *instructions.flags]
        self._target = target
        self._flags += [f"-DLANES={instructions.lanes}", f"-DTILE_VECTORS={instructions.tile_vectors}"]
        self._processes = processes
        sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(KERNELS.glob("*.[ch]")))).hexdigest()
        self._identity = repr((platform.machine(), self.version, self._command[1:], self._flags, sources))
        self._libraries = weakref.WeakValueDictionary[str, ctypes.CDLL]()
        self._loaded = cache.Recent[Symbol, Address](MAX_LOADED)

    def addresses(self, symbols: Iterable[Symbol]) -> dict[Symbol, Address]:
        """Load them, and compile those that the cache lacks."""
        found: dict[Symbol, Address] = {}
        missing: dict[str, list[Symbol]] = defaultdict(list)
        for symbol in dict.fromkeys(symbols):
            if address := self._loaded.get(symbol) or self._load(symbol):
                found[symbol] = address
            else:
                missing[symbol.prelude].append(symbol)
        if missing:
            found |= self._build([unit for group in missing.values() for unit in self._units(group)])
        return found

    def build(self, source: str) -> bytes:
        """One translation unit as a shared library."""
        with tempfile.TemporaryDirectory(prefix="crosstie-") as folder:
            unit, library = Path(folder, "unit.c"), Path(folder, "unit" + system.LIBRARY_SUFFIX[self._target])
            unit.write_text(f'#include "entry.h"\n{source}', encoding="utf-8")
            command = [*self._command, str(unit), *self._flags, "-I", str(KERNELS), "-o", str(library)]
            # zig would keep its own copy of every build for ever.
            environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
            done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise DeviceError(f"{self.version} failed on a cpu kernel:\n{done.stderr[:4000].strip()}")
            return library.read_bytes()

    def _key(self, *texts: str) -> str:
        return hashlib.sha256("\n".join((self._identity, *texts)).encode()).hexdigest()

    def _units(self, group: list[Symbol]) -> list[list[Symbol]]:
        count = max(min(self._processes, sum(bool(each.body) for each in group) // _BODIES_PER_PROCESS), 1)
        return [group[first::count] for first in range(count)]

    def _load(self, symbol: Symbol) -> Address | None:
        """An index entry names the library that holds a body, whatever else was compiled with it."""
        key = (cache.lookup(_INDEX, self._key(symbol.prelude, symbol.body)) or b"").decode()
        if (library := self._libraries.get(key)) is None:
            binary = cache.lookup(_LIBRARIES, key)
            if binary is None:
                return None
            library = self._libraries[key] = _open(binary)
        return self._remember(symbol, library)

    def _remember(self, symbol: Symbol, library: ctypes.CDLL) -> Address:
        address = Address(ctypes.addressof(ctypes.c_char.in_dll(library, symbol.name)))
        address.library = library
        return self._loaded.put(symbol, address)

    def _build(self, units: Sequence[Sequence[Symbol]]) -> dict[Symbol, Address]:
        from concurrent.futures import ThreadPoolExecutor

        found = {}
        sources = ["\n".join([unit[0].prelude, *dict.fromkeys(each.body for each in unit), ""]) for unit in units]
        try:
            with progress("Compiling cpu kernels", len(units)) as advance, ThreadPoolExecutor(self._processes) as pool:
                for unit, source, binary in zip(units, sources, pool.map(self.build, sources), strict=True):
                    key = self._key(source)
                    cache.store(_LIBRARIES, key, binary)
                    library = self._libraries[key] = _open(binary)
                    for symbol in unit:
                        cache.store(_INDEX, self._key(symbol.prelude, symbol.body), key.encode())
                        found[symbol] = self._remember(symbol, library)
                    advance(1)
        except OSError as error:
            raise DeviceError(f"cannot compile cpu kernels in {tempfile.gettempdir()}: {error}") from None
        return found


def _open(binary: bytes) -> ctypes.CDLL:
    try:
        return system.load_library(binary)
    except OSError as error:
        raise DeviceError(f"cannot load cpu kernels ({error}); set TMPDIR to a folder that allows programs") from None

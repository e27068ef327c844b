"""Turns GLSL into SPIR-V with Khronos's compiler, and keeps the results."""

import functools
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from crosstie import DeviceError, DeviceUnavailable
from crosstie.backends import cached, system

_FLAGS = ("--target-env", "vulkan1.2", "--quiet", "--stdin", "-S", "comp")


@dataclass(frozen=True)
class Glslang:
    program: str
    version: str

    @staticmethod
    def find() -> "Glslang":
        program = shutil.which("glslang") or shutil.which("glslangValidator")
        remedy = "get it with " + system.how_to_install("glslang", "the Vulkan SDK, or Debian's glslang-tools")
        if program is None:
            raise DeviceUnavailable(f"the shader compiler glslang is not on PATH; {remedy}")
        result = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
        if result.returncode or not result.stdout:
            raise DeviceUnavailable(f"{program} does not run ({result.stderr.strip()}); {remedy}")
        return Glslang(program, result.stdout.splitlines()[0].rpartition(":")[2].strip())

    def compile(self, source: str) -> bytes:
        return cached("spirv", f"{self.version} {_FLAGS}\n{source}", functools.partial(self._run, source))

    def knows(self, extension: str) -> bool:
        def probe() -> bytes:
            try:
                self._run(f"#version 450\n#extension {extension} : require\nvoid main() {{}}")
            except DeviceError as error:
                if "extension not supported" not in str(error):
                    raise
                return b"no"
            return b"yes"

        return cached("spirv", f"{self.version} knows {extension}", probe) == b"yes"

    def _run(self, source: str) -> bytes:
        try:
            with tempfile.TemporaryDirectory() as folder:
                output = Path(folder, "kernel.spv")
                command = [self.program, *_FLAGS, "-o", str(output)]
                result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
                if result.returncode:
                    raise DeviceError(f"glslang {self.version} refused a kernel:\n{result.stdout}{result.stderr}")
                return output.read_bytes()
        except OSError as error:
            raise DeviceError(f"{self.program} could not compile a kernel: {error}") from None

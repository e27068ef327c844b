"""The languages that kernels are written in, and what a device offers them."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from crosstie.backends.dtypes import ELEMENT_TYPES, DType, f64
from crosstie.backends.generator.expressions import expanded_functions

FOLDER = Path(__file__).parent


@functools.cache
def prelude_file(name: str) -> str:
    return (FOLDER / "preludes" / f"{name}.h").read_text(encoding="utf-8")


class Pointer(NamedTuple):
    """A kernel's argument: the address of a view's first element."""

    name: str
    written: bool
    backward: bool
    """Whether an index into it may be negative."""


class Signature(NamedTuple):
    """All that a dialect needs to wrap a body into a kernel."""

    arguments: Sequence[Pointer]
    parameters: Sequence[str]
    """The names of its integer parameters, of type `index_t`."""
    threads: int
    shared: Sequence[str]
    """Declarations of shared arrays, such as `float tile[64];`. Collectives add `uint exchange[threads];`."""
    wide: bool
    """Whether `index_t` has 64 bits."""
    apart: bool = False
    """Whether nothing that it writes is also reached through another argument."""


@dataclass(frozen=True)
class Dialect(ABC):
    name: ClassVar[str]
    grouped: ClassVar[bool] = True
    """Whether a group has several threads."""
    wide_indices: ClassVar[bool] = True
    max_arguments: ClassVar[int] = 64
    f64_library: ClassVar[bool] = True
    """Whether it has `exp`, `sin` and the like for f64, if it has that type."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The element types that its kernels can compute in, for `Capabilities.with_types`."""
        return ELEMENT_TYPES

    @property
    def tensor_cores(self) -> bool:
        """Whether kernels may use the matrix instructions of `preludes/ptx.h`."""
        return False

    @property
    def groups_can_wait(self) -> bool:
        """Whether groups start in order and keep running, so that one may wait for an earlier one's `POST`."""
        return False

    @property
    def groups_hand_over(self) -> bool:
        """Whether a group can `RECEIVE` what another of its launch has sent. Neither waits for the other."""
        return False

    @abstractmethod
    def prelude(self, target: Target) -> str:
        """What every kernel may use. `preludes/common.h` lists it."""

    @abstractmethod
    def wrap(self, name: str, signature: Signature, body: str) -> str:
        """A whole kernel, in which GROUP and THREAD are defined."""

    def grid(self, groups: int) -> tuple[int, int, int]:
        return groups, 1, 1


@dataclass(frozen=True)
class Target:
    dialect: Dialect
    threads: int = 256
    """The most threads that a group should have: a power of two, of at least 32."""
    thread_limit: int = 0
    """The most that a group can have, where that is more. It is for kernels that cannot do with fewer."""
    large_group: int = 0
    """The threads of a group that has a multiprocessor to itself, where such groups are known to run well."""
    subgroup: int = 0
    """How many adjacent threads can exchange values without a barrier. 0: none can."""
    shared_bytes: int = 16 << 10
    units: int = 1
    """How many multiprocessors or cores run groups."""
    integer_dot: bool = False
    software: bool = False
    """It runs on the processor, where barriers are dear and a thread should read adjacent bytes."""
    max_span: int = 2**62
    """The most bytes that one argument may cover."""


def _join(*names: str) -> str:
    return "\n".join(map(prelude_file, names))


def _wrapped(head: str, opening: Sequence[str], signature: Signature, body: str) -> str:
    index = "wide_t" if signature.wide else "int"
    defines = f"#define THREADS {signature.threads}\n#define index_t {index}\n"
    return "\n".join([f"{defines}{head} {{", *opening, body, "}\n#undef THREADS\n#undef index_t\n"])


@dataclass(frozen=True)
class C(Dialect):
    """void NAME(char *const *arguments, const int64_t *parameters, int64_t begin, int64_t end) runs those groups."""

    name = "c"
    grouped = False

    def prelude(self, target: Target) -> str:
        return _join("c", "pointers", "common", "wide", "math") + expanded_functions()

    def wrap(self, name: str, signature: Signature, body: str) -> str:
        head = f"void {name}(char *const *arguments, const wide_t *parameters, wide_t begin, wide_t end)"
        # Compilers heed `restrict` only on a function's own parameters.
        pointers = [f"char *{'restrict ' if signature.apart else ''}{each.name}" for each in signature.arguments]
        inputs = ", ".join([*pointers, "const wide_t *parameters", "wide_t begin", "wide_t end"])
        opening = [
            *(f"const wide_t {each} = parameters[{i}];" for i, each in enumerate(signature.parameters)),
            *signature.shared,
        ]
        loop = f"for (wide_t GROUP = begin; GROUP < end; GROUP++) {{\n{body}\n}}"
        inner = _wrapped(f"static inline void {name}_groups({inputs})", opening, signature._replace(wide=True), loop)
        passed = [*(f"arguments[{i}]" for i in range(len(pointers))), "parameters", "begin", "end"]
        return f"{inner}{head} {{ {name}_groups({', '.join(passed)}); }}\n"


@dataclass(frozen=True)
class Cuda(Dialect):
    name = "cuda"
    entry: str = ""
    """A statement that every kernel starts with."""
    matrices: bool = False
    """The GPU has compute capability 8.0 or later."""

    @property
    def tensor_cores(self) -> bool:
        return self.matrices

    @property
    def groups_can_wait(self) -> bool:
        return True

    def prelude(self, target: Target) -> str:
        return _join("cuda", "pointers", "ptx", "common", "wide", "lanes")

    def wrap(self, name: str, signature: Signature, body: str) -> str:
        inputs = [
            *(f"char *{each.name}" for each in signature.arguments),
            *(f"index_t {p}" for p in signature.parameters),
        ]
        head = f'extern "C" __global__ void __launch_bounds__(THREADS) {name}({", ".join(inputs)})'
        opening = [
            *(f"__shared__ __align__(16) {line}" for line in signature.shared),
            "const index_t GROUP = blockIdx.x;\nconst int THREAD = threadIdx.x;",
            self.entry,
        ]
        return _wrapped(head, opening, signature, body)


@dataclass(frozen=True)
class OpenCL(Dialect):
    """Each argument is a buffer and a `long` byte offset; the parameters follow them all."""

    name = "opencl"
    ptx: bool = False
    """The compiler takes NVIDIA's inline assembly, for compute capability 8.0 or later."""
    float64: bool = False
    """The device has `cl_khr_fp64`."""
    hide_constants: bool = False
    """The compiler would fold x * 0 to 0 even for a NaN, as Mesa's does."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(dtype for dtype in ELEMENT_TYPES if self.float64 or dtype is not f64)

    @property
    def tensor_cores(self) -> bool:
        return self.ptx

    @property
    def groups_can_wait(self) -> bool:
        return self.ptx

    def prelude(self, target: Target) -> str:
        shuffles = ["ptx"] if self.ptx else ["subgroups"] if target.subgroup else []
        switches = "#define FLOAT64\n" if self.float64 else ""
        switches += "#define HIDE_CONSTANTS\n" if self.hide_constants else ""
        switches += "#define INTEGER_DOT\n" if target.integer_dot and not self.ptx else ""
        return switches + _join("opencl", "pointers", *shuffles, "common", "wide", "lanes")

    def wrap(self, name: str, signature: Signature, body: str) -> str:
        inputs = [f"__global char *{each.name}_buffer, long {each.name}_offset" for each in signature.arguments]
        inputs += [f"index_t {each}" for each in signature.parameters]
        head = f"__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void {name}({', '.join(inputs)})"
        opening = [
            *(f"__local {line[:-1]} __attribute__((aligned(16)));" for line in signature.shared),
            *(f"__global char *const {a.name} = {a.name}_buffer + {a.name}_offset;" for a in signature.arguments),
            "const index_t GROUP = get_group_id(0);\nconst int THREAD = get_local_id(0);",
        ]
        return _wrapped(head, opening, signature, body)

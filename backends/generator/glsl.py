"""GLSL for Vulkan. Arguments are buffer addresses, so neither the storage range nor the offset alignment binds them."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from crosstie.backends import ceil_div
from crosstie.backends.dtypes import ELEMENT_TYPES, DType, f64, i64, u64
from crosstie.backends.generator.dialects import Dialect, Signature, Target, prelude_file
from crosstie.backends.generator.expressions import expanded_functions

MAX_GROUPS = 65535
"""Along one axis, on every device."""
BACKWARD_REACH = 2**30
"""How far before its first element a reversed view may start."""
_WIDE = re.compile(r"\b(u?wide_t|double|[IUF]64|(LOAD|STORE)_[iuf]64)\b")
_EXPANDED = re.compile(r"\bct_(erf|expm1|atan|tan|fmod)\(")


@dataclass(frozen=True)
class Glsl(Dialect):
    """Push constants hold the addresses, then as many of the number of groups and the parameters as fit.

    Those that are left over are specialisation constants.
    """

    name = "glsl"
    wide_indices = False
    max_arguments = 16
    f64_library = False
    storage_8: bool = False
    storage_16: bool = False
    push_bytes: int = 128
    int64: bool = False
    float64: bool = False
    """It needs `int64` too, since kernels load and fold the bits of a double."""
    rounds_halves: bool = False
    """The driver's `packHalf2x16` is known to round to the nearest even number."""
    hides_widening: bool = False
    """The driver loses the sign of an `int` that it sees widened and then compared, as Mesa 22's lavapipe does."""
    groups_hand_over: bool = False
    """The driver is known to keep `coherent` memory in step between groups."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        present = {i64: self.int64, u64: self.int64, f64: self.int64 and self.float64}
        return tuple(dtype for dtype in ELEMENT_TYPES if present.get(dtype, True))

    def prelude(self, target: Target) -> str:
        switches = {
            "STORAGE_8": self.storage_8,
            "STORAGE_16": self.storage_16,
            "INT64": self.int64,
            "FLOAT64": f64 in self.dtypes,
            "ROUNDS_HALVES": self.rounds_halves,
            "HIDES_WIDENING": self.hides_widening,
            "INTEGER_DOT": target.integer_dot,
            "SUBGROUP": target.subgroup,
        }
        defines = [f"#define {name} {int(value)}" for name, value in switches.items() if value]
        return "\n".join(["#version 450", *defines, *map(prelude_file, ("glsl", "common", "math"))])

    def wrap(self, name: str, signature: Signature, body: str) -> str:
        numbers, room = ["group_count", *signature.parameters], self._room(len(signature.arguments))
        members = [
            *(f"uvec2 {each.name}_first;" for each in signature.arguments),
            *(f"int {n};" for n in numbers[:room]),
        ]
        lines = [
            f"// {name}",
            f"#define THREADS {signature.threads}",
            "layout(local_size_x = THREADS) in;",
            f"layout(push_constant) uniform Arguments {{ {' '.join(members)} }};",
            *(f"layout(constant_id = {i}) const int {number} = 1;" for i, number in enumerate(numbers[room:])),
            *(f"shared {line}" for line in signature.shared),
        ]
        for each in signature.arguments:
            first = f"{each.name}_first"
            lines += [
                f"#define {each.name}_bias {BACKWARD_REACH * each.backward}",
                f"#define {each.name}_address {f'moved_back({first}, {BACKWARD_REACH}u)' if each.backward else first}",
                f"#define {each.name}_as(kind) {'Write' if each.written else 'Read'}##kind({each.name}_address)",
            ]
        # Only a shader that uses these gets them: each is compiled alone, and asks the driver for all that it names.
        if _WIDE.search(body):
            lines.append(prelude_file("wide"))
        if _EXPANDED.search(body):
            lines.append(expanded_functions())
        if any("exchange[" in line for line in signature.shared):
            lines.append(prelude_file("lanes"))
        group = "const int GROUP = int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x);"
        return "\n".join([*lines, "void main() {", group, "if (GROUP >= group_count) return;", body, "}\n"])

    def grid(self, groups: int) -> tuple[int, int, int]:
        rows = max(ceil_div(groups, MAX_GROUPS), 1)
        return ceil_div(groups, rows), rows, 1

    def pack(self, addresses: Sequence[int], groups: int, parameters: Sequence[int]) -> tuple[bytes, tuple[int, ...]]:
        """The push constants and the specialisation constants of a launch."""
        numbers, room = (groups, *parameters), self._room(len(addresses))
        return struct.pack(f"={len(addresses)}Q{len(numbers[:room])}i", *addresses, *numbers[:room]), numbers[room:]

    def _room(self, addresses: int) -> int:
        return max(self.push_bytes - 8 * addresses, 0) // 4

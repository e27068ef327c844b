"""Cooperative matrices, which are how Vulkan reaches tensor cores."""

from pathlib import Path

from crosstie.backends.generator import MatrixUnit

EXTENSION, BFLOAT_EXTENSION = "GL_KHR_cooperative_matrix", "GL_EXT_bfloat16"
KERNELS = Path(__file__).parent / "kernels"


def with_matrices(source: str, unit: MatrixUnit | None) -> str:
    """A shader, with the extensions that it needs if it is one of this folder's."""
    if unit is None or "// matrix_" not in source:
        return source
    version, _, rest = source.partition("\n")
    shapes = {"A": (unit.rows, unit.depth), "B": (unit.depth, unit.columns), "Accumulator": (unit.rows, unit.columns)}
    defines = [f"#define SHAPE_{use} {height}, {width}" for use, (height, width) in shapes.items()]
    if "bfloat16_t" in source:
        defines.append(f"#extension {BFLOAT_EXTENSION} : require")
    return "\n".join([version, *defines, (KERNELS / "matrices.h").read_text("utf-8"), rest])

"""Cooperative matrices, which are how Vulkan reaches tensor cores."""

from pathlib import Path

EXTENSION = "GL_KHR_cooperative_matrix"
KERNELS = Path(__file__).parent / "kernels"


def with_matrices(source: str, side: int) -> str:
    """A shader, with the extensions that it needs if it is one of this folder's."""
    if "// matrix_" not in source:
        return source
    version, _, rest = source.partition("\n")
    return "\n".join([version, f"#define MATRIX_SIDE {side}", (KERNELS / "matrices.h").read_text("utf-8"), rest])

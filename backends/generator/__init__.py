"""One kernel generator for C, CUDA C, OpenCL C and GLSL, for any backend. docs/generator.md is its guide."""

from crosstie.backends import ceil_div, round_up
from crosstie.backends.generator.builder import (
    SCRATCH,
    Argument,
    Builder,
    Kernel,
    Launch,
    Scratch,
    Variant,
    aligned,
    element_name,
    refuse_optional_types,
)
from crosstie.backends.generator.copies import Pitched, pitched
from crosstie.backends.generator.dialects import (
    FOLDER,
    C,
    Cuda,
    Dialect,
    OpenCL,
    Pointer,
    Signature,
    Target,
    prelude_file,
)
from crosstie.backends.generator.expressions import TYPES, converted, expanded_functions, literal, render
from crosstie.backends.generator.generator import Bound, Generator, matrix_variants
from crosstie.backends.generator.glsl import BACKWARD_REACH, Glsl
from crosstie.backends.generator.grouping import group_by_expert, refuse_grouping
from crosstie.backends.generator.homes import Homes
from crosstie.backends.generator.matrices import MatrixUnit
from crosstie.backends.generator.planes import Planes, repackable
from crosstie.backends.generator.rope import attention_layer_example

__all__ = [
    "BACKWARD_REACH",
    "C",
    "FOLDER",
    "SCRATCH",
    "TYPES",
    "Argument",
    "Bound",
    "Builder",
    "Cuda",
    "Dialect",
    "Generator",
    "Glsl",
    "Homes",
    "Kernel",
    "Launch",
    "MatrixUnit",
    "OpenCL",
    "Pitched",
    "Planes",
    "Pointer",
    "Scratch",
    "Signature",
    "Target",
    "Variant",
    "aligned",
    "attention_layer_example",
    "ceil_div",
    "converted",
    "element_name",
    "expanded_functions",
    "group_by_expert",
    "literal",
    "matrix_variants",
    "pitched",
    "prelude_file",
    "refuse_optional_types",
    "refuse_grouping",
    "render",
    "repackable",
    "round_up",
]

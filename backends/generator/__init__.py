"""One kernel generator for C, CUDA C, OpenCL C and GLSL, which the built-in backends share."""

from crosstie.backends.generator.builder import (
    Argument,
    Builder,
    Kernel,
    Launch,
    Scratch,
    Variant,
    refuse_optional_types,
)
from crosstie.backends.generator.copies import Pitched, pitched
from crosstie.backends.generator.dialects import FOLDER, C, Cuda, Dialect, OpenCL, Target
from crosstie.backends.generator.expressions import render
from crosstie.backends.generator.generator import Bound, Generator

__all__ = [
    "FOLDER",
    "Argument",
    "Bound",
    "Builder",
    "C",
    "Cuda",
    "Dialect",
    "Generator",
    "Kernel",
    "Launch",
    "OpenCL",
    "Pitched",
    "Scratch",
    "Target",
    "Variant",
    "pitched",
    "refuse_optional_types",
    "render",
]

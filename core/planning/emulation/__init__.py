"""Primitives on types that a device lacks, as primitives on the basic types.

A 64-bit element is two i32 words, the low one first. A u32 is one, and a narrower integer is one or two bytes. All are
views of the same storage, so nothing is converted on its way in or out.
"""

from crosstie.core.planning.emulation.nodes import in_basic_types
from crosstie.core.planning.emulation.products import in_float_products

__all__ = ["in_basic_types", "in_float_products"]

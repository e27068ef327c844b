"""Runs single primitives on a device, on data of any type."""

import numpy as np

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.graph import expr
from crosstie.core.graph.dtypes import dtype_of
from crosstie.core.graph.primitives import Matmul
from crosstie.core.tracing.emit import emit, emit_map


class Basic(ReferenceDevice):
    """Declares what a device of contract 1 has, and fails a test if it is shown anything else."""

    capabilities = Capabilities(strided_copy=True)

    def __init__(self):
        super().__init__("basic")

    def kernels(self, node):
        assert self.capabilities.refusal(node) is None, node
        return super().kernels(node)


def program(function, device, *arrays, strict=True, **options):
    """The jitted function, and its arguments in their own types."""
    return ct.jit(function, device=device, strict=strict, **options), [
        ct.asarray(x, x.dtype, device=device) for x in arrays
    ]


def run(function, device, *arrays, strict=True):
    jitted, arguments = program(function, device, *arrays, strict=strict)
    return [np.asarray(result) for result in jitted(*arguments)]


def mapped(formula, *operands, dtype=None):
    return emit_map(formula, operands, dtype or formula.dtype, operands[0].shape)


def applied(name, *operands):
    return mapped(expr.apply(name, *(expr.arg(i, x.dtype) for i, x in enumerate(operands))), *operands)


def product(a, b):
    return emit(Matmul(), [a, b], (*a.shape[:-1], b.shape[-1]), a.dtype)


def integers(rng, dtype, shape):
    """Of every length and sign, with the ends of the range and of each word among them."""
    bits = rng.integers(0, 2**64, shape, np.uint64).view(np.int64) >> rng.integers(0, 64, shape)
    edges = [sign * 2**power + step for power in (0, 7, 15, 31, 32, 63) for sign in (1, -1) for step in (-1, 0, 1)]
    chosen = rng.choice(np.array([edge % 2**64 for edge in edges], np.uint64), shape).view(np.int64)
    return np.where(rng.random(shape) < 0.3, chosen, bits).astype(dtype_of(dtype).stored_as)

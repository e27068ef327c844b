"""The released name of `crosstie.core.tracing`."""

from crosstie.core.public import Tensor, constant
from crosstie.core.tracing.emit import emit, emit_several

__all__ = ["Tensor", "constant", "emit", "emit_several"]

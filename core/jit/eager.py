"""What arrays do outside a trace."""

from typing import Any

from crosstie.core.errors import require
from crosstie.core.jit.options import jit
from crosstie.core.runtime import arrays, dlpack
from crosstie.core.tracing.tensor import Operand, Tensor


class Eager:
    asarray = staticmethod(arrays.asarray)
    read = staticmethod(arrays.read)
    export = staticmethod(dlpack.export)
    device_code = staticmethod(dlpack.device_code)

    @staticmethod
    def assign(target: Tensor, key: Any, value: Operand) -> None:
        """target[key] = value, outside a trace."""
        require(target.device is not None, "only an array on a device can be written outside ct.jit")
        jit(lambda array: array.__setitem__(key, value), target.device)(target)

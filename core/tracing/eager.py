"""Lets array functions be called outside a trace."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from crosstie.core.tracing.tensor import runtime
from crosstie.core.tracing.trace import tracing

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Outside a trace, run the function as a compiled program on the device of its array arguments.

    It is traced once for each kind of arguments, as by `ct.jit`, so it must depend on nothing else. A result that is an
    argument, or a view of one, stays that.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if tracing():
            return function(*args, **kwargs)
        result: R = runtime().compute(function, args, kwargs)
        return result

    return call

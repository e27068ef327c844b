"""The array class of the standard's namespace, and how the library's functions are made to give it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.tracing.tensor import Tensor

Function = Callable[..., Any]


class Array(Tensor):
    """An array whose operators and methods promote as the array API standard says, and never narrow."""

    __slots__ = ()


def _as_arrays(result: Any) -> Any:
    if type(result) is Tensor:
        return Array(result.view)
    if isinstance(result, tuple | list):
        parts = map(_as_arrays, result)
        return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)
    return result


def gives_arrays(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return _as_arrays(function(*args, **options))

    return call


def standard(function: Function) -> Function:
    """The function gives `Array`s, and takes numpy's in their own types."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if np.ndarray in map(type, args):
            device = next((each.device for each in args if isinstance(each, Tensor)), None)
            args = tuple(fn.asarray(each, each.dtype, device) if type(each) is np.ndarray else each for each in args)
        return _as_arrays(function(*args, **options))

    return call

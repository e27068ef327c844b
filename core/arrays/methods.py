"""The operators and methods of arrays, each a spelling of one of the library's functions."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from crosstie.core.arrays.conversion import copy_of
from crosstie.core.arrays.indexing import get_item, set_item
from crosstie.core.arrays.shapes import diagonal, permute_dims, squeeze, swapaxes
from crosstie.core.errors import WrongType, require
from crosstie.core.graph.dtypes import boolean
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor

Function = Callable[..., Any]

_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "bitwise_invert"}
_BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin")
_RENAMED_UFUNCS = {
    "absolute": "abs", "power": "pow", "invert": "bitwise_invert", "rint": "round", "arctan2": "atan2",
    "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}  # fmt: skip


def _operator(function: Function, reflected: bool = False) -> Function:
    def operator(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return operator


@eager
def _update(function: Function, target: Tensor, other: Operand) -> None:
    result = function(target, other)
    if result.dtype.floating and not target.dtype.floating:
        raise WrongType(f"{function.__name__} in place would cut floats to {target.dtype}")
    if target.dtype is boolean and result.dtype is not boolean:
        raise WrongType(f"{function.__name__} in place would cut {result.dtype} to bool")
    require(result.shape == target.shape, f"a result of shape {result.shape} cannot go in place of {target.shape}")
    target[...] = result


def _in_place(function: Function) -> Function:
    def operator(self: Tensor, other: Operand) -> Tensor:
        _update(function, self, other)
        return self

    return operator


def _with_numpys_keywords(function: Function) -> Function:
    """`np.sum(x)` calls `x.sum(axis=None, out=None)`, and so on."""

    def method(self: Tensor, *args: Any, out: None = None, dtype: object = None, **options: Any) -> Any:
        require(out is None, f"{function.__name__} takes no `out`; write out[...] = x.{function.__name__}()")
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        if dtype is None:
            return function(self, *args, **options)
        return function(self.astype(dtype), *args, **options).astype(dtype)

    method.__doc__ = function.__doc__
    return method


def _flat_by_default(function: Function) -> Function:
    def scan(x: Tensor, axis: int | None = None) -> Any:
        return function(x.reshape(x.size) if axis is None else x, axis=axis)

    return _with_numpys_keywords(scan)


def _as_one_sequence(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, Sequence) else (value,))]


def _transpose(self: Tensor, *axes: Any) -> Tensor:
    return self.T if not axes or axes[0] is None else permute_dims(self, _as_one_sequence(axes))


def methods_from(library: ModuleType) -> dict[str, Function]:
    """The library has the functions of the array API standard."""

    def ufunc(self: Tensor, called: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        function = getattr(library, _RENAMED_UFUNCS.get(called.__name__, called.__name__), None)
        if function is None or method != "__call__" or options:
            raise WrongType(f"numpy's {called.__name__} cannot be used so on a crosstie array; give it np.asarray(x)")
        return function(*inputs)

    def reshape(self: Tensor, *lengths: Any, order: str = "C", copy: bool | None = None) -> Any:
        require(order == "C", f"reshape takes the elements in C order only, not {order!r}")
        return library.reshape(self, _as_one_sequence(lengths), copy=copy)

    methods: dict[str, Function] = {
        "__getitem__": get_item,
        "__setitem__": set_item,
        "__array_ufunc__": ufunc,
        "astype": lambda self, dtype, copy=False: library.astype(self, dtype, copy=copy),
        "copy": copy_of,
        "reshape": reshape,
        "ravel": lambda self: self.reshape(self.size),
        "flatten": lambda self: self.copy().reshape(self.size),
        "transpose": _transpose,
        "swapaxes": swapaxes,
        "squeeze": squeeze,
        "diagonal": diagonal,
        "cumsum": _flat_by_default(library.cumulative_sum),
        "cumprod": _flat_by_default(library.cumulative_prod),
    }
    methods |= {name: getattr(library, name) for name in ("argsort", "nonzero", "repeat", "round")}
    methods |= {name: _with_numpys_keywords(getattr(library, name)) for name in (*_REDUCTIONS, "clip")}
    methods |= {f"__{name}__": getattr(library, function) for name, function in _UNARY.items()}
    methods |= {f"__{name}__": _operator(getattr(library, function)) for name, function in _COMPARISONS.items()}
    for name, function in ((name, getattr(library, function)) for name, function in _BINARY.items()):
        methods[f"__{name}__"], methods[f"__r{name}__"] = _operator(function), _operator(function, reflected=True)
        methods[f"__i{name}__"] = _in_place(function)
    return methods

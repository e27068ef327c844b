"""The standard's functions that are crosstie's own, each under the rule for its result's type."""

from crosstie.core import arrays as fn
from crosstie.core.runtime import dlpack
from crosstie.core.standard.array import gives_arrays, standard
from crosstie.core.standard.typing_rules import (
    accumulating,
    averaging,
    choosing,
    giving_indices,
    keeping_type,
    multiplying,
    of_floats,
    promoting,
)
from crosstie.core.tracing.tensor import Tensor

acos = of_floats(fn.acos)
acosh = of_floats(fn.acosh)
asin = of_floats(fn.asin)
asinh = of_floats(fn.asinh)
atan = of_floats(fn.atan)
atan2 = of_floats(fn.atan2)
atanh = of_floats(fn.atanh)
copysign = of_floats(fn.copysign)
cos = of_floats(fn.cos)
cosh = of_floats(fn.cosh)
divide = of_floats(fn.divide)
exp = of_floats(fn.exp)
expm1 = of_floats(fn.expm1)
hypot = of_floats(fn.hypot)
log = of_floats(fn.log)
log10 = of_floats(fn.log10)
log1p = of_floats(fn.log1p)
log2 = of_floats(fn.log2)
logaddexp = of_floats(fn.logaddexp)
nextafter = of_floats(fn.nextafter)
reciprocal = of_floats(fn.reciprocal)
sin = of_floats(fn.sin)
sinh = of_floats(fn.sinh)
sqrt = of_floats(fn.sqrt)
tan = of_floats(fn.tan)
tanh = of_floats(fn.tanh)

add = promoting(fn.add)
subtract = promoting(fn.subtract)
multiply = promoting(fn.multiply)
floor_divide = promoting(fn.floor_divide)
remainder = promoting(fn.remainder)
pow = promoting(fn.pow)
maximum = promoting(fn.maximum)
minimum = promoting(fn.minimum)
equal = promoting(fn.equal)
not_equal = promoting(fn.not_equal)
greater = promoting(fn.greater)
greater_equal = promoting(fn.greater_equal)
less = promoting(fn.less)
less_equal = promoting(fn.less_equal)

where = choosing(fn.where)

clip = keeping_type(fn.clip)

mean = averaging(fn.mean)
std = averaging(fn.std)
var = averaging(fn.var)

sum = accumulating(fn.sum)
prod = accumulating(fn.prod)
cumulative_sum = accumulating(fn.cumulative_sum)
cumulative_prod = accumulating(fn.cumulative_prod)

matmul = multiplying(fn.matmul)
tensordot = multiplying(fn.tensordot)
vecdot = multiplying(fn.vecdot)

argmax = giving_indices(fn.argmax)
argmin = giving_indices(fn.argmin)
argsort = giving_indices(fn.argsort)
count_nonzero = giving_indices(fn.count_nonzero)
searchsorted = giving_indices(fn.searchsorted)

abs = standard(fn.abs)
all = standard(fn.all)
any = standard(fn.any)
bitwise_and = standard(fn.bitwise_and)
bitwise_invert = standard(fn.bitwise_invert)
bitwise_left_shift = standard(fn.bitwise_left_shift)
bitwise_or = standard(fn.bitwise_or)
bitwise_right_shift = standard(fn.bitwise_right_shift)
bitwise_xor = standard(fn.bitwise_xor)
broadcast_arrays = standard(fn.broadcast_arrays)
broadcast_to = standard(fn.broadcast_to)
ceil = standard(fn.ceil)
concat = standard(fn.concat)
diff = standard(fn.diff)
empty_like = standard(fn.empty_like)
expand_dims = standard(fn.expand_dims)
flip = standard(fn.flip)
floor = standard(fn.floor)
full_like = standard(fn.full_like)
isfinite = standard(fn.isfinite)
isin = standard(fn.isin)
isinf = standard(fn.isinf)
isnan = standard(fn.isnan)
logical_and = standard(fn.logical_and)
logical_not = standard(fn.logical_not)
logical_or = standard(fn.logical_or)
logical_xor = standard(fn.logical_xor)
matrix_transpose = standard(fn.matrix_transpose)
max = standard(fn.max)
meshgrid = standard(fn.meshgrid)
min = standard(fn.min)
moveaxis = standard(fn.moveaxis)
negative = standard(fn.negative)
ones_like = standard(fn.ones_like)
permute_dims = standard(fn.permute_dims)
positive = standard(fn.positive)
repeat = standard(fn.repeat)
reshape = standard(fn.reshape)
roll = standard(fn.roll)
round = standard(fn.round)
sign = standard(fn.sign)
signbit = standard(fn.signbit)
sort = standard(fn.sort)
square = standard(fn.square)
squeeze = standard(fn.squeeze)
stack = standard(fn.stack)
take = standard(fn.take)
take_along_axis = standard(fn.take_along_axis)
tile = standard(fn.tile)
tril = standard(fn.tril)
triu = standard(fn.triu)
trunc = standard(fn.trunc)
unstack = standard(fn.unstack)
zeros_like = standard(fn.zeros_like)

broadcast_shapes = fn.broadcast_shapes
from_dlpack = gives_arrays(dlpack.from_dlpack)


@standard
def real(x: Tensor, /) -> Tensor:
    """The real part. There are no complex types, so that is x.

    >>> print(xp.real(xp.asarray([2.0])))
    [2.]
    """
    return x.copy()


@standard
def imag(x: Tensor, /) -> Tensor:
    """The imaginary part: zeros.

    >>> print(xp.imag(xp.asarray([2.0])))
    [0.]
    """
    return fn.zeros_like(x)


@standard
def conj(x: Tensor, /) -> Tensor:
    """The complex conjugate: x.

    >>> print(xp.conj(xp.asarray([2.0])))
    [2.]
    """
    return x.copy()

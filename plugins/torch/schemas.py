"""What PyTorch declares about its ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from crosstie.plugins.torch.sizes import SYMBOLIC, leaves
from crosstie.plugins.torch.table import names_of

_DESCRIBING = {
    *("size", "stride", "numel", "dim", "storage_offset", "is_contiguous", "is_strides_like_format"),
    *("sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "sym_is_contiguous", "is_same_size"),
    *("is_non_overlapping_and_dense", "prim.device", "prim.layout", "_assert_tensor_metadata", "_fused_sdp_choice"),
}


@functools.cache
def only_describes(op: Any) -> bool:
    """Whether it looks only at shapes and types."""
    return names_of(op)[1] in _DESCRIBING


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether PyTorch itself computes it by calling other ops."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return bool(has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call writes into."""
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return []
    declared = op._schema.arguments
    given = {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
    targets = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return [each for each in leaves(targets) if each is not None]


@functools.cache
def functional_twin(op: Any) -> Any:
    """For `add_`, or `add` with `out=`, the `add` that takes the same arguments and writes nothing."""
    if op.namespace != "aten" or not op._schema.is_mutable:
        return None
    packet = getattr(torch.ops.aten, names_of(op)[1].removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    twins = (each for each in overloads if not each._schema.is_mutable and _parameters(each) == _parameters(op))
    return next(twins, None)


def _parameters(op: Any) -> list[tuple[str, bool]]:
    return [(str(each.type), each.kwarg_only) for each in op._schema.arguments if not each.is_out]


def common_type(*operands: Any) -> Any:
    """Only the kind of a symbolic number counts. Asking about the number itself would fix its value."""
    return torch.result_type(*(SYMBOLIC[type(each)]() if type(each) in SYMBOLIC else each for each in operands))

"""Runs the samples of PyTorch's own operator tests, OpInfo, and compares each with eager PyTorch.

    python -m tests.plugins.torch.opinfo DEVICE TYPE [SAMPLES_PER_OP [OP...]]

A sample is recorded as `torch.compile` would have it recorded, but without its capture of bytecode, which is slow.
"""

import collections
import random
import sys
import warnings

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import crosstie as ct
from crosstie.plugins.torch import errors
from crosstie.plugins.torch.recording import record
from crosstie.plugins.torch.running import Runner

UNSET = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
"""Their values are whatever the memory held."""
FREE_AMONG_TIES = ("topk", "sort", "argsort")
TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-5, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def samples(dtype, per_op=None, names=(), seed=0):
    """Pairs of an op and a sample. With `per_op`, so many of each op's, chosen by the seed."""
    for op in op_db:
        if op.supports_dtype(dtype, "cpu") and (not names or op.name in names) and "jiterator" not in op.name:
            torch.manual_seed(seed)
            found = list(op.sample_inputs("cpu", dtype))
            chooser = random.Random(f"{seed} {op.full_name}")
            yield from ((op, each) for each in chooser.sample(found, min(per_op or len(found), len(found))))


def as_function(op, sample):
    """The call as a function of its tensors, which gives a flat list."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs), lambda x: type(x) is torch.Size)
    places = [at for at, each in enumerate(leaves) if torch.is_tensor(each)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(at, each) for at, each in enumerate(leaves)], structure)
        return pytree.tree_leaves(op(first, *args, **kwargs))

    return function, [leaves[at].detach() for at in places]


def _copies(tensors):
    """With the same strides and offsets, in memory of their own."""
    return [
        x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        if x.layout is torch.strided
        else x.clone()
        for x in tensors
    ]


def _compare(op, got, want, tensors):
    if op.name in FREE_AMONG_TIES and tensors[0].unique().numel() < tensors[0].numel():
        got, want = (each[: op.name != "argsort"] for each in (got, want))
    for ours, theirs in zip(got, want, strict=True):
        if not torch.is_tensor(theirs):
            assert ours == theirs or (ours != ours and theirs != theirs), (ours, theirs)
        elif op.name in UNSET:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            rtol = TOLERANCES.get(theirs.dtype.to_real(), 0)
            finite = theirs[theirs.isfinite()].abs() if rtol and theirs.layout is torch.strided else torch.zeros(0)
            scale = max(float(finite.double().median()), 0.1) if finite.numel() else 1
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=rtol * scale, equal_nan=True)


def outcome(op, sample, device):
    """One of "strict", "partly", "in PyTorch", "invalid" and "wrong", with the reason."""
    function, tensors = as_function(op, sample)
    theirs, ours = _copies(tensors), _copies(tensors)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            torch.manual_seed(42)
            want = function(*theirs)
        except Exception as error:
            return "invalid", str(error)
        try:
            fake_mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
            recording = record(function, [fake_mode.from_tensor(each) for each in ours], fake_mode)
        except Exception as error:
            return "in PyTorch", f"{type(error).__name__}: {error}"
        try:
            errors.reported.clear()
            # OpInfo wraps a random op in a call that seeds PyTorch with 42, which a recording leaves out.
            torch.manual_seed(42)
            got = Runner(recording, [], ct.find_device(device), strict=False)(*ours)
            _compare(op, got, want, tensors)
            torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=1e-3, equal_nan=True)
        except Exception as error:
            return "wrong", f"{type(error).__name__}: {error} for {sample.summary()}"
    left = [str(each.message) for each in warned if each.category is errors.FallbackWarning]
    return ("partly", left[0]) if left else ("strict", "")


def tally(chosen, device):
    """For each outcome, the name and the reason of each sample that had it."""
    found = collections.defaultdict(list)
    for op, sample in chosen:
        kind, reason = outcome(op, sample, device)
        found[kind].append((op.full_name, " ".join(reason.split())))
    return found


if __name__ == "__main__":
    device, dtype, *rest = sys.argv[1:]
    found = tally(samples(getattr(torch, dtype), int(rest[0]) if rest else None, rest[1:]), device)
    for kind in ("partly", "in PyTorch", "wrong"):
        reasons = dict(found[kind])
        for name, count in collections.Counter(name for name, _ in found[kind]).items():
            print(f"{kind}: {name} x{count}: {reasons[name][:400]}")
    print({kind: len(each) for kind, each in found.items()})

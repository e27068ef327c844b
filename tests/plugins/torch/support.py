import torch
from torch.utils import _pytree as pytree


def compiled(function, device="reference", strict=True, **settings):
    options = {"strict": strict} | ({"device": device} if device else {})
    return torch.compile(function, backend="crosstie", options=options, **settings)


def assert_same(got, want):
    """In value and type, and in every stride that counts."""
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if torch.is_tensor(theirs) and theirs.numel():
            assert all(a == b for a, b, n in zip(ours.stride(), theirs.stride(), theirs.shape, strict=True) if n > 1)


def assert_near(got, want, share=1e-3):
    """Within a share of the output's norm."""
    assert got.shape == want.shape and got.dtype == want.dtype
    error = float((got - want).double().norm() / want.double().norm())
    assert error < share
    return error

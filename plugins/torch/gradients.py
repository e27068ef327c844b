"""Gradients of a graph that crosstie ran. The backward pass runs the graph again in PyTorch."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from crosstie.plugins.torch.steps import Recording, Ref


def with_gradients(
    run: Callable[..., Sequence[Any]], graph: Callable[..., Any], recording: Recording, wanted: Sequence[bool]
) -> Callable[..., Any]:
    """`run` and `graph` compute the same. `wanted` says which of their results have gradients."""
    users = Counter(each.buffer for each in recording.outputs if isinstance(each, Ref))
    alone = [
        isinstance(each, Ref) and users[each.buffer] == 1 and not each.buffer.is_input for each in recording.outputs
    ]
    passed_through = {
        at: recording.inputs.index(each.buffer)
        for at, each in enumerate(recording.outputs)
        if isinstance(each, Ref) and each.buffer.is_input and not each.views
    }
    graph = _in_the_present_modes(graph)

    class RecomputedInPyTorch(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
            context.numbers = {at: each for at, each in enumerate(inputs) if not torch.is_tensor(each)}
            context.save_for_backward(*map(_savable, inputs))
            context.set_materialize_grads(False)
            # Autograd forbids writes to a view that is made here, so one that shares with nothing stops being a view.
            results = [each.detach() if own else each for each, own in zip(run(*inputs), alone, strict=True)]
            fixed = [each for each, flows in zip(results, wanted, strict=True) if torch.is_tensor(each) and not flows]
            context.mark_non_differentiable(*fixed)
            return tuple(results)

        @staticmethod
        def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
            needed, again = context.needs_input_grad, torch.is_grad_enabled()
            with torch.enable_grad():
                # Views keep the inputs apart, though one may have been computed from another.
                saved = enumerate(context.saved_tensors)
                inputs = [context.numbers[at] if each is None else each.view_as(each) for at, each in saved]
                pairs = zip(graph(*inputs), gradients, strict=True)
                flowing = [(result, each) for result, each in pairs if each is not None and result.requires_grad]
            if not flowing:
                return (None,) * len(inputs)
            results, seeds = zip(*flowing, strict=True)
            sources = [each for each, needs in zip(inputs, needed, strict=True) if needs]
            found = iter(torch.autograd.grad(results, sources, seeds, allow_unused=True, create_graph=again))
            return tuple(next(found) if needs else None for needs in needed)

    def call(*inputs: Any) -> Any:
        with torch.enable_grad():
            results = RecomputedInPyTorch.apply(*inputs)
        # Autograd would turn an input that is given back into such a view.
        return [inputs[passed_through[at]] if at in passed_through else each for at, each in enumerate(results)]

    return call


def _in_the_present_modes(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever the modes are when `backward()` is called, the graph starts in those in which it was captured."""
    for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        graph = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))(graph)
    tracked = torch.is_grad_enabled()

    def call(*inputs: Any) -> Any:
        with torch.set_grad_enabled(tracked):
            return graph(*inputs)

    return call


def _savable(value: Any) -> Any:
    if not torch.is_tensor(value):
        return None
    return value.clone() if value.is_inference() else value

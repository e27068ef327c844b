"""The backend that `torch.compile` calls with each graph that it captures."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

import crosstie as ct
from crosstie.plugins.torch import schemas
from crosstie.plugins.torch.errors import Unsupported, leave_to_pytorch, reported, supported
from crosstie.plugins.torch.gradients import with_gradients
from crosstie.plugins.torch.recording import record
from crosstie.plugins.torch.running import Runner
from crosstie.plugins.torch.steps import Recording, Ref

_OPTIONS = ("device", "strict")
_BEYOND_OPS = re.compile(
    r"_(grad|jvp)_increment_nesting|_enter_dual_level|^(grad|backward|requires_grad_)$|stream|_event"
    r"|^set_autocast|_set_deterministic|manual_seed"
)
"""Calls whose effect is no op on tensors, so that a recording would lose it."""


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph for `torch.compile`. The options are these.

    device: a name such as "vulkan". By default, the device that holds the tensors.
    strict: it is an error to leave any work to PyTorch, or to another device.
    """
    device, strict = _settings(options or {}, mode)
    try:
        recording = _recorded(graph, examples)
        wanted = _gradients_wanted(graph, recording)
    except (
        Exception
    ) as error:  # Whatever fake tensors cannot do, PyTorch can. It also raises for a graph that is wrong.
        cause = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}".splitlines()[0]
        return functools.partial(_all_in_pytorch, graph, cause, strict)
    runner = Runner(recording, [at for at, each in enumerate(examples) if _is_weight(each)], device, strict)
    run = with_gradients(runner, graph, recording, wanted) if any(wanted) else runner
    grad_modes = _grad_modes(graph)

    def call(*inputs: Any) -> Any:
        if _has_tangents(inputs):
            return _all_in_pytorch(graph, "gradients in forward mode", strict, *inputs)
        if runner.writes_shared_memory(*inputs):
            return _all_in_pytorch(graph, "a write to an input that overlaps another", strict, *inputs)
        results = tuple(run(*inputs))
        if grad_modes:
            torch.set_grad_enabled(grad_modes[-1])
        return results

    return call


backend.reset = reported.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.


def _settings(options: Mapping[str, Any], mode: str | None) -> tuple[ct.Device | None, bool]:
    if mode not in (None, "default"):
        raise ValueError(f"the crosstie backend has no mode {mode!r}; leave it out")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ValueError(f"the crosstie backend has no option {unknown[0]!r}; it has {' and '.join(_OPTIONS)}")
    device, strict = options.get("device"), options.get("strict", False)
    if not isinstance(strict, bool):
        raise ValueError(f"the option strict is True or False, not {strict!r}")
    if isinstance(device, torch.device):
        device = str(device)
    if not isinstance(device, str | ct.Device | None):
        raise ValueError(f'the option device is a name such as "vulkan", not {device!r}')
    return None if device is None else ct.find_device(device), strict


def _all_in_pytorch(graph: Any, cause: str, strict: bool, *inputs: Any) -> Any:
    leave_to_pytorch([f"a whole graph, because of {cause}"], strict)
    return graph(*inputs)


def _has_tangents(inputs: Sequence[Any]) -> bool:
    """PyTorch does not capture a graph again for them."""
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in filter(torch.is_tensor, inputs)
    )


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or bool(getattr(value, "_dynamo_static_input_type", None))


def _fake(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _fake_inputs(graph: Any) -> list[Any]:
    return [_fake(node) for node in graph.graph.find_nodes(op="placeholder")]


def _fake_outputs(graph: Any) -> list[Any]:
    return [_fake(node) for node in graph.graph.output_node().args[0]]


def _grad_modes(graph: Any) -> list[bool]:
    """What the graph sets the mode to, in order."""
    return [node.args[0] for node in graph.graph.nodes if node.target is torch._C._set_grad_enabled]


def _recorded(graph: Any, examples: Sequence[Any]) -> Recording:
    calls = [node.target for node in graph.graph.nodes if node.op in ("call_function", "call_method")]
    names = {getattr(each, "__name__", str(each)) for each in calls}
    for name in names:
        supported(not _BEYOND_OPS.search(name), f"a call of {name}")
    for each in filter(torch.is_tensor, examples):
        supported(type(each) in (torch.Tensor, torch.nn.Parameter), f"a tensor of class {type(each).__name__}")
        supported(not torch._C._functorch.is_functorch_wrapped_tensor(each), "a transform of torch.func")
    fakes = [_fake(node) for node in graph.graph.nodes]
    fake_mode = next((each.fake_mode for each in fakes if isinstance(each, FakeTensor)), None) or detect_fake_mode()
    # Autocast acts on the parts of a composite op, which it sees only if PyTorch takes the op apart.
    casts = "_enter_autocast" in names or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    torch.clear_autocast_cache()  # It holds the casts that were made of these fakes when the graph was captured.
    recording = record(graph.forward, _fake_inputs(graph), fake_mode, whole=not casts)
    for output, fake in zip(recording.outputs, _fake_outputs(graph), strict=True):
        agrees = not (isinstance(output, Ref) and torch.is_tensor(fake)) or output.layout.dtype is fake.dtype
        supported(agrees, "a result whose type depends on the mode")
    return recording


def _gradients_wanted(graph: Any, recording: Recording) -> list[bool]:
    """Which outputs have gradients. They come from running the graph again, which must give the same and do no harm."""
    tracked = torch.is_grad_enabled() or any(_grad_modes(graph))
    wanted = [tracked and torch.is_tensor(each) and each.requires_grad for each in _fake_outputs(graph)]
    inputs = zip(recording.inputs, _fake_inputs(graph), strict=True)
    written = [fake for buffer, fake in inputs if buffer in recording.written_inputs]
    if any(wanted) or (tracked and any(each.grad_fn for each in written)):
        draws = any(schemas.is_random(step.op) for step in recording.steps if not step.operator)
        supported(not written, "gradients through a call that writes its inputs or buffers; use torch.no_grad()")
        supported(not draws, "gradients through random numbers; use model.eval() or torch.no_grad()")
        supported(any(getattr(each, "requires_grad", False) for each in _fake_inputs(graph)), "a new leaf tensor")
    return wanted

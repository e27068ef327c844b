"""What arrays do outside a trace."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from crosstie.core.arrays import asarray
from crosstie.core.contract.device import Device
from crosstie.core.errors import TraceError
from crosstie.core.graph import Graph
from crosstie.core.jit import signatures, trees
from crosstie.core.jit.dispatch import Dispatcher
from crosstie.core.jit.settings import settings_for
from crosstie.core.jit.variants import Tracing
from crosstie.core.planning.plan import Plan, make_plan
from crosstie.core.registry import find_device
from crosstie.core.runtime import arrays, dlpack
from crosstie.core.runtime.pools import when_short_of_memory
from crosstie.core.tracing.constants import keeps_host_types
from crosstie.core.tracing.tensor import Tensor

MAX_VARIANTS = 256
"""For each function and device."""
MAX_FUNCTIONS = 512


class Eager:
    """The `Runtime` that arrays call."""

    upload = staticmethod(arrays.upload)
    filled = staticmethod(arrays.filled)
    read = staticmethod(arrays.read)
    export = staticmethod(dlpack.export)
    device_code = staticmethod(dlpack.device_code)

    @staticmethod
    def compute(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = signatures.flatten(args, kwargs)
        device = device_of(leaves)
        if np.ndarray in map(type, leaves):
            leaves = _without_narrowing(leaves, device)
        variant, program, arguments = _dispatcher(function, device).bind(leaves, structure)
        results = variant.arrays(leaves, program.call(arguments))
        if variant.plan.output_devices.count(device) == len(variant.plan.output_devices):
            return results
        # Another device did what this one cannot. The next function must find the results beside its other arrays.
        arrays, nesting = trees.flatten(results)
        return trees.unflatten(nesting, [each.to_device(device) for each in arrays])


def _without_narrowing(leaves: Sequence[Any], device: Device) -> Sequence[Any]:
    """As inputs of a program, numpy's arrays would narrow. Where they must not, they go to the device first."""
    if not keeps_host_types(leaf.dtype if isinstance(leaf, Tensor) else leaf for leaf in leaves):
        return leaves
    return [asarray(leaf, leaf.dtype, device) if type(leaf) is np.ndarray else leaf for leaf in leaves]


def device_of(leaves: Sequence[Any]) -> Device:
    """The one device that the arrays among these are on, or the default device if there are none."""
    device = None
    for leaf in leaves:
        if isinstance(leaf, Tensor) and (home := leaf.view.storage.home) and home is not device:
            if device:
                raise TraceError(f'the arrays are on {device} and {home}; move one, as in x.to_device("{device}")')
            device = home
    return device or find_device()


@functools.lru_cache(MAX_FUNCTIONS)
def _dispatcher(function: Callable[..., Any], device: Device) -> Dispatcher:
    return Dispatcher(Tracing(function, functools.partial(_plan, device), keeps_views=True), MAX_VARIANTS)


when_short_of_memory.append(_dispatcher.cache_clear)


def _plan(device: Device, graph: Graph) -> Plan:
    # A folded result would be held for as long as its program is.
    return make_plan(graph, replace(settings_for((device,)), evaluate=None))

"""`ct.jit` and `ct.on`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, overload

from crosstie.core.contract.capabilities import Disabled
from crosstie.core.contract.device import Device
from crosstie.core.jit import costs
from crosstie.core.jit.jitted import Jitted
from crosstie.core.jit.settings import settings_for
from crosstie.core.registry import find_device, find_devices
from crosstie.core.tracing.trace import current_trace

_Devices = str | Device | Sequence[str | Device] | None


@overload
def jit(function: Callable[..., Any], device: _Devices = None, **options: Any) -> Jitted: ...
@overload
def jit(*, device: _Devices = None, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    device: _Devices = None,
    *,
    strict: bool = False,
    sync: Literal["async", "blocking"] = "async",
    batch_invariant: bool = False,
    check: bool = True,
    disable: Iterable[Disabled] = (),
    rules_off: Iterable[str] = (),
    stream_weights: bool = False,
    certified: bool = True,
    verify: float = 0.0,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compile a function of arrays for a device, or for several. Without a function, it gives a decorator.

    strict: leaving the device for something that it cannot run is an error.
    sync: "blocking" makes every copy block the host.
    batch_invariant: a row keeps its bits at any row count, on devices that declare it, at some cost for many rows.
    check: on a device's first use, test the features that the graph needs.
    disable: classes of work to route round, besides those that certificates disable.
    rules_off: the names of rewrite rules to leave out.
    stream_weights: where it is faster, run the host's large products on an accelerator, sending the weights each call.
    certified: False ignores certificates, makes no check and folds no constants, as a test of the device itself must.
    verify: the share of nodes to recheck against the oracle as they run. One that departs is corrected and disabled.

    >>> distance = ct.jit(lambda a, b: ct.sqrt(ct.sum((a - b) ** 2)))
    >>> print(distance(np.array([3.0, 4.0]), 0.0))
    5.0
    """
    options: dict[str, Any] = {
        "strict": strict,
        "sync": sync,
        "check": check,
        "disable": tuple(disable),
        "rules_off": (rules_off,) if isinstance(rules_off, str) else tuple(rules_off),
        "certified": certified,
        "verify": verify,
    }
    streaming_pays = costs.streaming_pays if stream_weights else None
    settings = settings_for(find_devices(device), streaming_pays=streaming_pays, **options)
    again = functools.partial(jit, batch_invariant=batch_invariant, stream_weights=stream_weights, **options)
    decorator = functools.partial(Jitted, settings=settings, invariant=batch_invariant, again=again)
    return decorator if function is None else decorator(function)


@contextmanager
def on(device: str | Device) -> Iterator[None]:
    """Inside a trace, run what this block records on one device.

    >>> def step(x):
    ...     with ct.on("reference"):
    ...         return x + 1
    >>> ct.jit(step, "cpu,reference").plan(np.ones(2)).summary()["devices"]
    ['reference:0']
    """
    trace = current_trace()
    before, trace.device = trace.device, find_device(device)
    try:
        yield
    finally:
        trace.device = before

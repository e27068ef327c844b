"""A compiled function: traced once for each kind of arguments, and replayed."""

import functools
import pickle
import pkgutil
from collections.abc import Callable
from typing import Any, Self

from crosstie.core.errors import DeviceUnavailable, require
from crosstie.core.jit.dispatch import Dispatcher
from crosstie.core.jit.signatures import flatten
from crosstie.core.jit.variants import Tracing
from crosstie.core.jit.verifying import Verifier
from crosstie.core.planning.plan import Plan, Settings, make_plan
from crosstie.core.registry import find_device
from crosstie.core.tracing.trace import tracing

MAX_VARIANTS = 128


class Pending:
    """A step that has been submitted."""

    def __init__(self, collect: Callable[[], Any]) -> None:
        self._collect: Callable[[], Any] | None = collect
        self._result: Any = None

    def result(self) -> Any:
        """Wait for the step, and give what the function returned, as numpy arrays."""
        if collect := self._collect:
            self._result, self._collect = collect(), None
        return self._result


class Jitted:
    def __init__(
        self,
        function: Callable[..., Any],
        settings: Settings,
        invariant: bool,
        again: Callable[..., "Jitted"] | None = None,
    ) -> None:
        """`again` makes its like in another process, from the function and the names of the devices."""
        require(callable(function), f"ct.jit takes a function first, not {function!r}; name a device with device=")
        functools.update_wrapper(self, function, updated=())
        self._function, self._devices, self._again = function, settings.devices, again
        how = Tracing(function, lambda graph: make_plan(graph, settings), invariant)
        self._dispatcher = Dispatcher(how, MAX_VARIANTS)
        self._verifier = settings.watch if isinstance(settings.watch, Verifier) else None
        self._departures = 0

    def _drop_outdated_plans(self) -> None:
        if self._verifier and self._verifier.departures != self._departures:
            self._departures = self._verifier.departures
            self._dispatcher.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run it. The results are arrays on the device."""
        if tracing():
            return self._function(*args, **kwargs)
        self._drop_outdated_plans()
        leaves, structure = flatten(args, kwargs)
        variant, program, arguments = self._dispatcher.bind(leaves, structure)
        return variant.arrays(leaves, program.call(arguments))

    def __get__(self, instance: object, owner: type | None = None) -> "Self | _Method":
        """As a method, it is traced once for each instance."""
        return self if instance is None else _Method(self, instance)

    def submit(self, *args: Any, **kwargs: Any) -> Pending:
        """Queue a run whose results go to the host. Numpy arguments may be changed as soon as it returns."""
        self._drop_outdated_plans()
        leaves, structure = flatten(args, kwargs)
        variant, program, arguments = self._dispatcher.bind(leaves, structure)
        outputs = program.submit(arguments)
        pending = Pending(lambda: variant.on_host(leaves, outputs()))
        if variant.written:
            pending.result()
        return pending

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Do all that a first call with these arguments would, short of running."""
        self._drop_outdated_plans()
        self._dispatcher.bind(*flatten(args, kwargs))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do."""
        self._drop_outdated_plans()
        return self._dispatcher.variant(*flatten(args, kwargs))[0].plan

    def __reduce__(self) -> str | tuple[Any, ...]:
        """It goes by its name if it was made by a decorator, and else as its function and options. Programs stay."""
        name = getattr(self, "__qualname__", "")
        if _named(f"{self.__module__}:{name}", pkgutil.resolve_name) is self:
            return name
        for device in self._devices:
            if self._again is None or _named(device.name, find_device) is not device:
                raise pickle.PicklingError(
                    f"cannot pickle a function compiled for {device}, which another process would not find by name; "
                    "send the plain function, and call ct.jit there"
                )
        return self._again, (self._function, [device.name for device in self._devices])


class _Method(functools.partial[Any]):
    """A compiled function with its instance."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in ("submit", "compile", "plan"):
            raise AttributeError(f"a compiled method has no attribute {name!r}")
        return functools.partial(getattr(self.func, name), *self.args)


def _named(name: str, find: Callable[[str], object]) -> object:
    try:
        return find(name)
    except (AttributeError, ImportError, ValueError, DeviceUnavailable):
        return None

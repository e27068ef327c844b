"""Finds plugins and their devices. A plugin that fails is listed with its reason, and harms nothing else."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import pluggy

from crosstie.core import hooks
from crosstie.core.contract.device import CONTRACT_VERSION, Backend, Device
from crosstie.core.errors import DeviceUnavailable, Error
from crosstie.core.forks import Guarded
from crosstie.core.system import may_have_gpu


@dataclass(frozen=True)
class Listing:
    """A device, or a backend or plugin that has none, with the reason."""

    name: str
    backend: str
    available: bool
    reason: str = ""
    device: Device | None = None

    def __str__(self) -> str:
        return self.name


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


class Registry(Guarded):
    def __init__(self) -> None:
        super().__init__()
        self.manager = pluggy.PluginManager("crosstie")
        self.manager.add_hookspecs(hooks)
        self.failures: dict[str, str] = {}
        self._opened: dict[Backend, Sequence[Device] | str] = {}
        self._offered: dict[pluggy.HookImpl, list[Any]] = {}

    def discover(self) -> None:
        for entry in sorted(entry_points(group="crosstie"), key=lambda entry: entry.name):
            try:
                self.register(entry.load(), entry.name)
            except (Exception, SystemExit) as error:
                self.failures[entry.name] = f"the plugin failed to load: {_reason(error)}"

    def register(self, plugin: object, name: str | None = None) -> None:
        try:
            self.manager.register(plugin, name)
        except pluggy.PluginValidationError:
            # Some releases of pluggy leave the plugin half registered.
            if self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            raise

    def unregister(self, plugin: object) -> None:
        self.manager.unregister(plugin)

    def add_hooks(self, specifications: ModuleType) -> None:
        """Let a plugin define hooks for other plugins."""
        self.manager.add_hookspecs(specifications)

    def collect(self, hook: str) -> list[Any]:
        """All that the plugins offer through a hook without arguments, in the order of the plugins' names."""
        caller = getattr(self.manager.hook, hook, None)
        offering = sorted(caller.get_hookimpls() if caller else (), key=lambda each: each.plugin_name)
        return [offered for each in offering for offered in self._ask(each, hook)]

    def _ask(self, implementation: pluggy.HookImpl, hook: str = "crosstie_backends") -> list[Any]:
        try:
            return [*implementation.function()]  # type: ignore[misc]
        except Exception as error:
            self.failures[implementation.plugin_name] = f"its {hook} failed: {_reason(error)}"
            return []

    def backends(self) -> list[Backend]:
        # Each plugin is asked once: it may make a new Backend on every call, which would be opened anew.
        with self.lock:
            offering = self.manager.hook.crosstie_backends.get_hookimpls()
            self._offered = {each: self._offered.get(each) or self._ask(each) for each in offering}
            found = [each for offered in self._offered.values() for each in offered if isinstance(each, Backend)]
        return sorted(found, key=lambda backend: (-backend.priority, backend.name))

    def open(self, backend: Backend) -> Sequence[Device] | str:
        """The backend's devices, or why it has none."""
        with self.lock:
            if backend not in self._opened:
                self._opened[backend] = self._try_to_open(backend)
            return self._opened[backend]

    def _try_to_open(self, backend: Backend) -> Sequence[Device] | str:
        if backend.contract not in range(1, CONTRACT_VERSION + 1):
            known = f"this crosstie has contracts 1 to {CONTRACT_VERSION}"
            return f"it was written for device contract {backend.contract!r}, but {known}; a newer crosstie may run it"
        try:
            return tuple(backend.devices()) or "it found no device"
        except Exception as error:
            return _reason(error)


@functools.cache
def registry() -> Registry:
    found = Registry()
    found.discover()
    return found


def offered(hook: str) -> list[Any]:
    """All that the plugins offer through a hook without arguments, which may be one that a plugin made up.

    >>> "devices" in [command.name for command in ct.offered("crosstie_commands")]
    True
    """
    return registry().collect(hook)


def devices() -> list[Listing]:
    """Every device present, and every backend or plugin that has none.

    >>> [each.available for each in ct.devices() if each.backend == "cpu"]
    [True]
    """
    listings = []
    for backend in registry().backends():
        opened = registry().open(backend)
        if isinstance(opened, str):
            listings.append(Listing(backend.name, backend.name, False, opened))
        else:
            listings += [Listing(device.name, backend.name, True, "", device) for device in opened]
    return listings + [Listing(name, name, False, reason) for name, reason in registry().failures.items()]


def _devices_of(backend: Backend) -> Sequence[Device]:
    opened = registry().open(backend)
    return () if isinstance(opened, str) else opened


def present() -> Iterator[Device]:
    """Every device, the best first. A backend is opened only when its turn comes."""
    for backend in registry().backends():
        yield from _devices_of(backend)


def _hardware(backends: Sequence[Backend]) -> Iterator[Device]:
    for backend in backends:
        yield from [device for device in _devices_of(backend) if not device.info.software][:1]


def stand_ins() -> Iterator[Device]:
    return _hardware([backend for backend in registry().backends() if backend.stands_in])


def find_device(name: str | Device | None = None) -> Device:
    """The device called `backend` or `backend:index`. By default, the best one present.

    >>> ct.find_device("cpu")
    cpu:0
    """
    if isinstance(name, Device):
        return name
    backends = registry().backends()
    if name is None:
        gpu = may_have_gpu()
        for device in _hardware([each for each in backends if each.priority > 0 and (gpu or not each.needs_gpu)]):
            return device
        raise DeviceUnavailable("no device is available; `crosstie devices` says why")
    wanted, colon, index = str(name).strip().lower().partition(":")
    matches = [backend for backend in backends if backend.name.lower() == wanted]
    if not matches:
        known = ", ".join(sorted(backend.name for backend in backends))
        raise DeviceUnavailable(
            f"{name!r} is not available: {registry().failures[wanted]}"
            if wanted in registry().failures
            else f"there is no device {name!r}; the backends are {known}"
        )
    if len(matches) > 1:
        raise DeviceUnavailable(f"several plugins provide a backend called {wanted!r}; uninstall all but one")
    opened = registry().open(matches[0])
    if isinstance(opened, str):
        raise DeviceUnavailable(f"{wanted} is not available: {opened}")
    for device in opened if colon else sorted(opened, key=lambda device: device.info.software):
        if not colon or str(device.index) == index:
            return device
    raise DeviceUnavailable(f"there is no device {name!r}; {wanted} has {', '.join(each.name for each in opened)}")


def find_devices(names: str | Device | Sequence[str | Device] | None = None) -> tuple[Device, ...]:
    """Devices from a list, or from names separated by commas.

    >>> ct.find_devices("cpu,reference")
    (cpu:0, reference:0)
    """
    parts = names.split(",") if isinstance(names, str) else names if isinstance(names, Sequence) else [names]
    found = tuple(find_device(part) for part in parts)
    if not found or len(set(found)) < len(found):
        raise DeviceUnavailable(f"name each device once, and at least one, not {names!r}")
    return found

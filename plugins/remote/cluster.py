"""Connects to a Ray cluster, and runs work on each of its nodes."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import crosstie as ct
from crosstie.core.system import install_command

T = TypeVar("T")
_CONNECT_SECONDS = 5


class ClusterNode(NamedTuple):
    label: str
    id: str

    @property
    def placement(self) -> dict[str, Any]:
        """Ray's options for work that runs on this node and claims none of its resources."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    import socket

    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (ValueError, OverflowError):
        raise ct.DeviceUnavailable(f"a Ray address is HOST:PORT or auto, not {address!r}") from None
    except OSError as error:
        raise ct.DeviceUnavailable(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


def connect(address: str) -> list[ClusterNode]:
    """The live nodes that offer a processor, in an order that every client agrees on."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run`, Ray would otherwise upload the working folder and build an environment on each node.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError:
        raise ct.DeviceUnavailable(
            f"Ray is not installed; run `{install_command('ray')}` here and on each node"
        ) from None
    if not ray.is_initialized():
        if address != "auto":
            _check_reachable(address)
        try:
            ray.init(address, logging_level="error", log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise ct.DeviceUnavailable(f"cannot join the Ray cluster at {address}: {error}") from None
    live = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not live:
        raise ct.DeviceUnavailable(f"the Ray cluster at {address} has no node that offers a CPU")
    return sorted(ClusterNode(f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}", node["NodeID"]) for node in live)


def as_error(error: Exception, where: str) -> ct.Error:
    """Ray's report of a failed call, as the error that a local device would raise."""
    cause = getattr(error, "cause", None)
    if isinstance(cause, ct.Error):
        return type(cause)(f"{where}: {cause}")
    if isinstance(cause, Exception):
        return ct.DeviceError(f"{where}: {type(cause).__name__}: {cause}")
    return ct.DeviceLost(f"{where} was lost: its Ray worker died or cannot be reached ({type(error).__name__})")


def _local_names(wanted: Sequence[str]) -> list[str]:
    return list(wanted) or [each.name for each in ct.devices() if each.available and each.backend != "ray"]


def on_every_device(
    address: str, function: Callable[[str], T], devices: Sequence[str] = ()
) -> Iterator[tuple[str, T | ct.Error]]:
    """Call `function` on each node with the name of each device there, or of those in `devices`.

    Nodes work at once, and each takes its devices in turn. A call that fails gives its error, and harms no other.
    """
    nodes = connect(address)
    import ray

    def start(node: ClusterNode, work: Callable[[Any], Any], argument: Any) -> Any:
        return ray.remote(lambda: work(argument)).options(max_retries=0, **node.placement).remote()

    running: dict[Any, tuple[ClusterNode, str | None]] = {start(n, _local_names, devices): (n, None) for n in nodes}
    waiting: dict[ClusterNode, list[str]] = {}
    while running:
        (done,), _ = ray.wait(list(running))
        node, name = running.pop(done)
        label = f"{name} on {node.label}" if name else node.label
        try:
            outcome = ray.get(done)
        except ray.exceptions.RayError as error:
            yield label, as_error(error, label)
        else:
            if name:
                yield label, outcome
            else:
                waiting[node] = outcome
        if waiting.get(node):
            name = waiting[node].pop(0)
            running[start(node, function, name)] = node, name

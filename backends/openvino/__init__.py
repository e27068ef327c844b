"""The `openvino` backend: each partition becomes one OpenVINO model, on any device that OpenVINO lists."""

from collections.abc import Sequence

from crosstie import hookimpl
from crosstie.backends import Backend, Device


def _devices() -> Sequence[Device]:
    from crosstie.backends.openvino.device import find_devices

    return find_devices()


@hookimpl
def crosstie_backends() -> list[Backend]:
    # With no priority it is used only when asked for: `cpu` is faster on the same processor.
    return [Backend("openvino", _devices, contract=2)]

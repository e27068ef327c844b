"""What goes wrong with an ONNX model."""

import crosstie as ct


class OnnxError(ct.Error):
    """The base of these."""


class InvalidModel(OnnxError):
    """The file is damaged, or its graph has no meaning."""


class InvalidInput(OnnxError, ValueError):
    """The values given to a run do not fit the model."""


class Unsupported(OnnxError):
    """The model needs an op, an attribute or a type that crosstie lacks."""


def supported(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"{what} is not supported")


def require(condition: object, otherwise: str) -> None:
    """Inside an operator, whose step adds the node's name and its inputs."""
    if not condition:
        raise ValueError(otherwise)

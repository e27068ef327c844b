"""PyTorch models on any device: `torch.compile(model, backend="crosstie")`."""

from crosstie.plugins.torch.dynamo import backend
from crosstie.plugins.torch.errors import FallbackWarning, Unsupported

__all__ = ["FallbackWarning", "Unsupported", "backend"]

"""Text generation: `load` a model, then `stream`, `generate`, or drive many requests with `submit` and `step`."""

from crosstie.plugins.generation.benchmark import bench
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.engine import Engine
from crosstie.plugins.generation.errors import ContextExceeded, GenerationError, RollbackRefused
from crosstie.plugins.generation.loading import load
from crosstie.plugins.generation.requests import Request, Stats, Update
from crosstie.plugins.generation.sampling import Sampling
from crosstie.plugins.generation.session import Session

__all__ = [
    "ContextExceeded",
    "Drafter",
    "Engine",
    "GenerationError",
    "Request",
    "RollbackRefused",
    "Sampling",
    "Session",
    "Stats",
    "Update",
    "bench",
    "load",
]

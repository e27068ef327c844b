"""Text generation: `load` a model, then `stream`, `generate`, or drive many requests with `submit` and `step`."""

from crosstie.plugins.generation.advice import advised_sampling
from crosstie.plugins.generation.benchmark import bench
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.engine import Engine
from crosstie.plugins.generation.errors import ContextExceeded, GenerationError, RollbackRefused
from crosstie.plugins.generation.grammars import Grammar
from crosstie.plugins.generation.loading import load
from crosstie.plugins.generation.requests import Request, Stats, Update
from crosstie.plugins.generation.sampling import Sampling
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.steering import Logprobs

__all__ = [
    "ContextExceeded",
    "Drafter",
    "Engine",
    "GenerationError",
    "Grammar",
    "Logprobs",
    "Request",
    "RollbackRefused",
    "Sampling",
    "Session",
    "Stats",
    "Update",
    "advised_sampling",
    "bench",
    "load",
]

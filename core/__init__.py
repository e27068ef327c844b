"""The graph, the planner and the device contract. Nothing here names a backend or a model."""

from pathlib import Path

# Modules that were released under another name keep it through that folder.
__path__.append(str(Path(__file__).parent / "released"))

"""The graph, the planner and the device contract. Nothing here names a backend or a model."""

"""The stages from a traced graph to a plan. Each is a function of frozen values."""

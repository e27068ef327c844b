"""How much of the long suites to run."""

import os

WHOLE = os.environ.get("CROSSTIE_WHOLE") == "1"
"""Run them whole. Otherwise each runs a fixed part, which keeps CI short."""

"""Runs cases in supervised workers, stage by stage, and shrinks what fails."""

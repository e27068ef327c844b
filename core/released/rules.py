"""The released name of `crosstie.core.contract.rules`."""

from crosstie.core.contract.rules import Replace, Rule, Surroundings, fuse, rule

__all__ = ["Replace", "Rule", "Surroundings", "fuse", "rule"]

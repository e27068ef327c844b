"""Checks the tags that a user types, since a misspelt one would silently disable nothing."""

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.variants import shared_rules
from crosstie.core.contract.capabilities import DEVICE_TAGS, FIXED_TAGS, op_tags
from crosstie.core.contract.device import Device
from crosstie.core.graph.dtypes import ELEMENT_TYPES, QUANTISED_TYPES
from crosstie.core.graph.expr import FUNCTIONS


def checked_tags(text: str, device: Device) -> str:
    """The tags in their stored form. Any kernel's name is taken, because only a node can ask a device for those."""
    known = {
        *FIXED_TAGS,
        *DEVICE_TAGS,
        *op_tags(),
        *(f"dtype:{dtype}" for dtype in (*ELEMENT_TYPES, *QUANTISED_TYPES)),
        *(f"function:{name}" for name in (*FUNCTIONS, "cast", "sum")),
        *(f"rule:{rule.name}" for rule in (*shared_rules(), *device.rules)),
    }
    spellings, tags = {tag.lower(): tag for tag in known}, set()
    for word in text.replace(",", " ").split():
        kind, _, value = word.partition(":")
        if word.lower() not in spellings and not (kind == "kernel" and value):
            alike = sorted(tag for tag in known if tag.startswith(f"{kind}:"))
            kinds = sorted({tag.partition(":")[0] + ":" for tag in known} | {"kernel:"})
            raise UsageError(f"there is no tag {word!r}; use one of {', '.join(alike or kinds)}")
        tags.add(spellings.get(word.lower(), word))
    if not tags or (len(tags) > 1 and any(tag.startswith("device:") for tag in tags)):
        raise UsageError("give one device: tag, or tags of nodes such as 'op:linear dtype:Q4_K'")
    for kind in ("op:", "kernel:"):
        if sum(tag.startswith(kind) for tag in tags) > 1:
            raise UsageError(f"a node has one {kind} tag, so none has all of {text!r}; disable each class by itself")
    return " ".join(sorted(tags))

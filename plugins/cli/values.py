"""Reads the values of options as people type them."""

import importlib.util
import math
import re
from collections.abc import Sequence

import crosstie as ct
from crosstie.core.contract.capabilities import DEVICE_TAGS, FIXED_TAGS, Disabled, op_tags
from crosstie.core.contract.device import Device
from crosstie.core.graph.dtypes import dtype_of
from crosstie.core.system import install_command

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_NAMED_KINDS = ("op", "kernel", "function", "rule")


class UsageError(ct.Error):
    """An option's value makes no sense."""


def is_onnx(model: str) -> bool:
    return model.lower().endswith(".onnx")


def require_extra(extra: str, need: str) -> None:
    """The extra has the name of the package that it installs."""
    if importlib.util.find_spec(extra) is None:
        raise ct.Error(
            f"{need} needs the {extra} package; install crosstie's [{extra}] extra with `{install_command(extra)}`"
        )


def items(*texts: str) -> list[str]:
    """What commas or spaces separate."""
    return [item for text in texts for item in text.replace(",", " ").split()]


def token_ids(text: str) -> list[int]:
    found = items(text.strip().strip("[]"))
    if not found or not all(re.fullmatch("[0-9]{1,10}", item) for item in found):
        raise UsageError(f"--ids takes token ids such as 1,2,3, not {text[:60]!r}")
    return list(map(int, found))


def shares(text: str, devices: Sequence[object]) -> list[float]:
    try:
        found = [float(item) for item in items(text)]
    except ValueError:
        found = []
    if not (0 < sum(found) < math.inf and min(found) >= 0):
        raise UsageError(f"--split takes shares of the layers such as 3,1, not {text!r}")
    if len(found) != len(devices):
        raise UsageError(f"--split needs one share for each device in --device: {len(devices)}, not {len(found)}")
    return found


def byte_count(text: str, option: str) -> int:
    """6G and 6GB are powers of ten, and 6Gi and 6GiB powers of two."""
    size = _SIZE.fullmatch(text.strip())
    if not size:
        raise UsageError(f"{option} takes a size such as 6GB or 512MiB, not {text!r}")
    power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


def budgets(texts: Sequence[str], devices: Sequence[Device]) -> dict[Device, int]:
    """Each is DEVICE=SIZE. A size alone is for the device at the same place in --device."""
    found = {}
    for place, entry in enumerate(entry for text in texts for entry in text.split(",")):
        name, named, size = entry.rpartition("=")
        device = ct.find_device(name) if named else devices[place] if place < len(devices) else None
        if device is None or device not in devices:
            raise UsageError(f"--budget {entry} is not for a device in use; --device has {names(devices)}")
        found[device] = byte_count(size, "--budget")
    return found


def draft_length(text: str) -> int | str:
    text = text.strip().lower()
    if text != "auto" and not re.fullmatch("[0-9]{1,4}", text):
        raise UsageError(f"--draft takes a number of tokens or auto, not {text!r}")
    return text if text == "auto" else int(text)


def disabled(text: str) -> Disabled:
    """A device feature, or tags that together name a class of work, such as op:linear,dtype:Q4_0."""
    tags = [_tag(item) for item in items(text)]
    if not tags or (len(tags) > 1 and any(tag.startswith("device:") for tag in tags)):
        raise UsageError(f"--disable takes one device feature, or the tags of one class of work, not {text!r}")
    return Disabled(frozenset(tags), "disabled on the command line")


def _tag(text: str) -> str:
    kind, _, value = (text if ":" in text else f"device:{text}").partition(":")
    if kind == "dtype":
        return f"dtype:{dtype_of(value)}"
    tag, fixed = f"{kind}:{value}", (*FIXED_TAGS, *DEVICE_TAGS)
    if tag not in fixed and not (kind in _NAMED_KINDS and value):
        forms = [each.removeprefix("device:") for each in DEVICE_TAGS]
        forms += [*(f"{each}:NAME" for each in ("dtype", *_NAMED_KINDS)), *FIXED_TAGS]
        raise UsageError(f"--disable does not know {text!r}; it takes {', '.join(forms)}")
    return tag


def require_known_ops(entries: Sequence[Disabled]) -> None:
    """Call it once the model is built, as a plugin may define its ops no sooner."""
    known = sorted(op_tags())
    for tag in (tag for entry in entries for tag in entry.tags):
        if tag.startswith("op:") and tag not in known:
            raise UsageError(f"--disable does not know {tag!r}; the ops are {', '.join(known)}")


def names(devices: Sequence[Device]) -> str:
    return ", ".join(device.name for device in devices)


def size_in_words(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"

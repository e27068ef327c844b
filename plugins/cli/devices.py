"""`crosstie devices`."""

import json
from typing import Annotated, Any

import typer

import crosstie as ct
from crosstie.core.registry import Listing


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the devices present, and how to get the others."""
    listings = ct.devices()
    if as_json:
        print(json.dumps([_record(listing) for listing in listings]))
        return
    width = max((len(listing.name) for listing in listings), default=0)
    for listing in sorted(listings, key=lambda listing: not listing.available):
        print(f"{listing.name:{width}}  {_describe(listing)}")


def _is_default(listing: Listing) -> bool:
    try:
        return listing.device is ct.find_device()
    except ct.DeviceUnavailable:
        return False


def _record(listing: Listing) -> dict[str, Any]:
    record: dict[str, Any] = {name: getattr(listing, name) for name in ("name", "backend", "available", "reason")}
    if listing.device:
        record |= {name: getattr(listing.device.info, name) for name in ("description", "memory_bytes", "software")}
        record |= {"driver": listing.device.info.driver, "default": _is_default(listing)}
    return record


def _describe(listing: Listing) -> str:
    if not listing.device:
        return f"not available: {listing.reason}"
    info = listing.device.info
    notes = [
        note for note, holds in (("software driver", info.software), ("the default", _is_default(listing))) if holds
    ]
    return ", ".join([info.description, f"{info.memory_bytes / 2**30:.1f} GiB", *notes])

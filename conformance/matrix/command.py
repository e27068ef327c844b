"""`crosstie matrix`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from crosstie.conformance.matrix import badge, markdown, page, report
from crosstie.conformance.reporting import sources
from crosstie.core.cache import write_atomically
from crosstie.core.contract import certificates
from crosstie.core.errors import Error

_FORMATS: dict[str, Callable[[report.Record], str]] = {
    ".html": page.render,
    ".md": markdown.render,
    ".json": lambda record: json.dumps(record, indent=1) + "\n",
    ".svg": badge.render,
}


def _of_this_machine() -> list[certificates.Certificate]:
    """One damaged entry in the cache does not hold back the others."""
    found = []
    for path in certificates.stored():
        try:
            found.append(sources.read(path))
        except certificates.CertificateError as error:
            certificates.warn(f"{error}. It is left out")
    return found


def matrix(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[CERTIFICATE]...", help="Certificates, or folders of them. By default, this machine's."
        ),
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="Write a .html, .md or .json file, or a .svg badge. It may be repeated.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="Also store compact copies of the certificates in this folder.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON rather than Markdown.")] = False,
) -> None:
    """Report features by devices, from the certificates of any number of machines."""
    inputs = list(sources.files(paths or []))
    for path in out or ():
        if path.suffix.lower() not in _FORMATS:
            raise Error(f"--out {path} must end in one of {', '.join(_FORMATS)}")
        if path.is_dir() or path.resolve() in map(Path.resolve, inputs or certificates.stored()):
            raise Error(f"--out {path} is a folder or one of the certificates; name another file")
    merged = sources.merge(map(sources.read, inputs) if paths else _of_this_machine())
    if not merged:
        raise Error("there is no certificate yet; `crosstie conform` makes one for each device")
    record = report.build(merged)
    if keep:
        for certificate in merged:
            sources.keep(certificate, keep)
    for path in out or ():
        write_atomically(path, _FORMATS[path.suffix.lower()](record).encode(errors="replace"))
        print(f"wrote {path}", file=sys.stderr)
    if as_json or not out:
        sys.stdout.buffer.write(_FORMATS[".json" if as_json else ".md"](record).encode(errors="replace"))

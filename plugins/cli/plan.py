"""`crosstie plan`."""

import functools
import inspect
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from crosstie.plugins.cli import onnx_models, values
from crosstie.plugins.cli.options import AsJson, ModelOptions, note, takes_a_model
from crosstie.plugins.cli.recorded import RecordedDevice
from crosstie.plugins.generation import Engine

_As = Annotated[Path | None, Option("--as", metavar="CERTIFICATE", help="Plan for the device that this records.")]


def _or_as_recorded(command: Callable[..., None]) -> Callable[..., None]:
    """Add --as, which takes the place of --device."""

    @functools.wraps(command)
    def wrapper(certificate: Path | None, **given: Any) -> None:
        if certificate:
            if given["device"] or given["split"] or given["budget"] or given["verify"]:
                raise values.UsageError("--as plans for one device; leave out --device, --split, --budget and --verify")
            device = RecordedDevice.read(certificate)
            cases = len(device.certificate.results)
            note(f"Planning for {device.info.description}, from the {cases:,} cases of its certificate.")
            if device.certificate.limits is None:
                note(
                    "This certificate is older than format 2, so it cannot tell the device's memory, its largest "
                    "allocation or its optional types. `crosstie conform --out FILE` there makes one that can."
                )
            given |= {"device": device, "no_check": True}
        command(**given)

    added = inspect.Parameter("certificate", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_As)
    wrapper.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = command.__annotations__ | {"certificate": _As}
    return wrapper


@_or_as_recorded
@onnx_models.or_for_onnx(onnx_models.plan)
@takes_a_model
def plan(
    options: ModelOptions,
    prompt: Annotated[
        int | None, Option("-p", "--prompt", metavar="N", min=1, help="Explain a prompt chunk of N tokens instead.")
    ] = None,
    kernels: Annotated[bool, Option("--kernels", help="List every kernel, copy and wait.")] = False,
    as_json: AsJson = False,
) -> None:
    """Explain one decode step: what runs where, what is copied and waited for, and what fell back."""
    engine = options.load(must_fit=False)
    shortfall = engine.shortfall if all(device.info.memory_bytes for device in engine.devices) else ""
    draft = engine.session.limits.snapshots - 1 if engine.draft == "auto" else engine.draft
    step = engine.prompt_plan(prompt) if prompt else engine.plan(sequences=engine.parallel, draft=draft)
    if as_json:
        record = step.summary() | {"layers": [device.name for device in engine.placement]}
        record |= {"fits": False, "reason": shortfall} if shortfall else {}
        print(json.dumps(record | ({"steps": repr(step).splitlines()} if kernels else {})))
        return
    print(f"{options.model}: {engine.file.architecture}, {_describe_layers(engine)}.")
    if shortfall:
        print(f"It does not fit: {shortfall}. This is the plan with memory to spare.")
    print(step.explain())
    if kernels:
        print(f"\n{step}")


def _describe_layers(engine: Engine) -> str:
    runs = [(device, len(list(layers))) for device, layers in itertools.groupby(engine.placement)]
    return ", then ".join(f"{count} {'layers' if count > 1 else 'layer'} on {device}" for device, count in runs)

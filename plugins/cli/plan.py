"""`crosstie plan`."""

import itertools
import json
from typing import Annotated

from typer import Option

from crosstie.plugins.cli import onnx_models
from crosstie.plugins.cli.options import AsJson, ModelOptions, takes_a_model
from crosstie.plugins.generation import Engine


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
    draft = engine.session.limits.snapshots - 1 if engine.draft == "auto" else engine.draft
    step = engine.prompt_plan(prompt) if prompt else engine.plan(sequences=engine.parallel, draft=draft)
    if as_json:
        record = step.summary() | {"layers": [device.name for device in engine.placement]}
        record |= {"fits": False, "reason": engine.shortfall} if engine.shortfall else {}
        print(json.dumps(record | ({"steps": repr(step).splitlines()} if kernels else {})))
        return
    print(f"{options.model}: {engine.file.architecture}, {_describe_layers(engine)}.")
    if engine.shortfall:
        print(f"It does not fit: {engine.shortfall}. This is the plan with memory to spare.")
    print(step.explain())
    if kernels:
        print(f"\n{step}")


def _describe_layers(engine: Engine) -> str:
    runs = [(device, len(list(layers))) for device, layers in itertools.groupby(engine.placement)]
    return ", then ".join(f"{count} layer{'s' * (count > 1)} on {device}" for device, count in runs)

"""`crosstie bench`."""

import json
from typing import Annotated

from typer import Option

from crosstie.core.contract.clocks import warm_up_seconds
from crosstie.core.contract.host_memory import HostMemory
from crosstie.core.system import peak_resident_memory
from crosstie.plugins import generation
from crosstie.plugins.cli import onnx_models, values
from crosstie.plugins.cli.options import AsJson, ModelOptions, Trace, takes_a_model, timeline


@onnx_models.or_for_onnx(onnx_models.bench)
@takes_a_model
def bench(
    options: ModelOptions,
    prompt: Annotated[int, Option("-p", "--prompt", metavar="N", min=0, help="Prompt tokens. 0 skips pp.")] = 512,
    tokens: Annotated[int, Option("-n", "--tokens", metavar="N", min=0, help="Tokens to decode. 0 skips tg.")] = 128,
    depth: Annotated[int, Option("-d", "--depth", metavar="N", min=0, help="Tokens already in the context.")] = 0,
    repeats: Annotated[int, Option("-r", "--repeats", metavar="N", min=1, help="Timed runs, after a warm-up.")] = 5,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Measure tokens per second for a prompt (pp) and for decoding (tg), as llama-bench does."""
    if not prompt and not tokens:
        raise values.UsageError("-p 0 with -n 0 leaves nothing to measure")
    needed = depth + max(prompt + 1, tokens + 2)
    free = {device: device.free_memory() for device in options.devices() if not isinstance(device, HostMemory)}
    engine = options.load(least_ctx=needed, needs_text=False)
    seconds = max(map(warm_up_seconds, engine.devices))
    with timeline(trace):
        rates = generation.bench(engine, prompt, tokens, depth, repeats, warm_up_seconds=seconds)
    memory = {device.name: max(before - device.free_memory(), 0) for device, before in free.items()}
    memory["host"] = peak_resident_memory()
    if as_json:
        record = {
            "model": options.model,
            "devices": [device.name for device in engine.devices],
            **{"prompt": prompt, "tokens": tokens, "depth": depth, "repeats": repeats, "parallel": engine.parallel},
            **dict.fromkeys(("pp", "tg")) | rates,
            "peak_bytes": memory.get(engine.devices[0].name) or memory["host"],
            "memory": memory,
            "weight_bytes": engine.weight_bytes,
            "state_bytes": engine.state_bytes,
        }
        print(json.dumps(record))
        return
    print(f"{options.model} on {values.names(engine.devices)}")
    for part, count in (("pp", prompt), ("tg", tokens)):
        if count:
            label = f"{part}{count} at depth {depth}" if depth else f"{part}{count}"
            if part == "tg" and engine.parallel > 1:
                label += f", {engine.parallel} sequences"
            print(f"{label}: {rates[part]:,.1f} ± {rates[f'{part}_stddev']:,.1f} tokens/s")
    peaks = ", ".join(f"{values.size_in_words(nbytes)} on {name}" for name, nbytes in memory.items() if nbytes)
    weights, state = map(values.size_in_words, (engine.weight_bytes, engine.state_bytes))
    print(f"peak memory: {peaks} (weights {weights}, state {state})")

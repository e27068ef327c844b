"""Whole models, through the same engine that users run."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from crosstie.conformance.errors import Unavailable, Wrong
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import Stage, grid, promise, rows_of
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.lockstep import Lockstep
from crosstie.conformance.judging.data import Array
from crosstie.core.contract.device import Device
from crosstie.core.errors import Error
from crosstie.core.graph.dtypes import Q4_0, Q4_K, Q8_0, DType, f16, f32
from crosstie.plugins.cli.values import is_onnx, require_extra

OWN_MODELS = "own models"
_ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next", "step35"]
_WITH_EXPERTS = ("qwen3moe", "qwen35moe", "qwen3next", "step35")
_TOKENS, _DECODED = 14, 3


def _engine(rig: Rig, source: str | Path, device: Device, **options: Any) -> Any:
    from crosstie.plugins.generation import load

    disabled = () if device is rig.reference else rig.disabled
    return load(source, device, strict=True, certified=False, disable=disabled, **options)


@promise(
    "{architecture}",
    rows_of("architecture dtype", ("llama", f32), ("qwen35", Q4_0)),
    grid(architecture=_ARCHITECTURES)
    + rows_of("architecture dtype", ("llama", f16), ("llama", Q4_K), ("qwen3", Q8_0), ("qwen3moe", Q4_K)),
    group="Programs",
    stage=Stage.PROGRAMS,
)
def tiny_model(rig: Rig, architecture: str = "llama", dtype: DType = f32) -> None:
    """A prompt and a few decode steps give the reference's logits.

    With f32 weights only the f16 cache blurs them, and with others the rounding of activations in every product. A
    near tie between experts may go either way, so there a quarter of the tokens may be further off.
    """
    from crosstie.plugins.architectures.tiny import write_tiny

    ids = rig.rng.integers(0, 256, _TOKENS).tolist()
    with tempfile.TemporaryDirectory() as folder:
        path = write_tiny(Path(folder, "tiny.gguf"), architecture, dtype.name.upper())

        def logits(device: Device) -> Array:
            return np.asarray(_engine(rig, path, device, ctx=64).logits(ids, decode=_DECODED))

        wanted, found = logits(rig.reference), logits(rig.device)
        errors = np.nan_to_num(np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1), nan=np.inf)
        allowed = 0.01 if dtype is f32 else 0.1
        worst = errors.max()
        if architecture in _WITH_EXPERTS and worst < 1:
            worst = max(np.sort(errors[:-_DECODED])[-3], np.sort(errors[-_DECODED:])[-2])
        if worst > allowed:
            logits(Lockstep(rig))
            raise Wrong(f"logits are off by {worst:.2g} of their size, past {allowed}, though each node alone is right")


def _run_onnx(source: str, device: Device | str, **options: Any) -> None:
    require_extra("onnx", "an ONNX model")
    from crosstie.plugins.onnx import InferenceSession, feeds, hub

    session = InferenceSession(hub.locate(source), device, **options)
    session.run(None, feeds.completed(session, {}, {}))


def open_own_model(source: str) -> None:
    """Raise what is wrong with a user's model, whatever the device."""
    if is_onnx(source):
        _run_onnx(source, "cpu", check=False)
    else:
        from crosstie.plugins.generation import load

        load(source, "reference", ctx=2, must_fit=False)


@promise(OWN_MODELS, (), group="Programs", stage=Stage.PROGRAMS)
def own_model(rig: Rig, digest: str = "") -> None:
    """Every node, on the model's real weights and activations: of a prompt and a decode step, or of made-up inputs."""
    source, lockstep = attachments.get(digest), Lockstep(rig)
    try:
        open_own_model(source)
    except Error as error:
        raise Unavailable(f"the model cannot be loaded: {error}") from None
    if is_onnx(source):
        _run_onnx(source, lockstep, certified=False, disable=rig.disabled)
    else:
        engine = _engine(rig, source, lockstep)
        ids = rig.rng.integers(0, engine.vocabulary, min(20, engine.context - 3)).tolist()
        engine.generate(ids, max_tokens=2, ignore_eos=True)
    rig.expect(lockstep.checked > 0, "no node ran")
    rig.note = f"{lockstep.checked} nodes agree with the reference"

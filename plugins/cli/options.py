"""The options that every command with a MODEL shares."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import crosstie as ct
from crosstie.core.contract.device import Device
from crosstie.plugins.cli import values
from crosstie.plugins.files import ModelFile, ModelFileError, Tokenizer, open_model
from crosstie.plugins.generation import Engine, load
from crosstie.plugins.generation.loading import DEFAULT_CONTEXT

ALSO_FOR_ONNX = ("model", "device", "sync", "threads", "strict", "no_check", "verify", "disable", "no_rule")


class Sync(StrEnum):
    ASYNC = "async"
    BLOCKING = "blocking"


class CacheType(StrEnum):
    F16 = "F16"
    Q8_0 = "Q8_0"


AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Trace = Annotated[Path | None, Option(metavar="FILE", dir_okay=False, help="Write a timeline for Perfetto.")]


def _option(metavar: str, description: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=description, **settings)


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, Argument(metavar="MODEL", help="A GGUF or ONNX file, a Hugging Face folder or a hub id.")]
    device: Annotated[str | None, _option("A,B", "The devices to use. By default, the best one present.")] = None
    split: Annotated[str | None, _option("1,1", "Each device's share of the layers. By default, by memory.")] = None
    budget: Annotated[list[str] | None, _option("[DEVICE=]SIZE", "The most memory to use, as in cuda=6GB.")] = None
    sync: Annotated[Sync, Option(help="Whether copies between devices are queued or waited for.")] = Sync.ASYNC
    quant: Annotated[str | None, _option("Q8_0|Q4_0", "Quantise the weights as they load.")] = None
    ctx: Annotated[int | None, _option("N", "Tokens of context for each sequence. By default 4096.", min=1)] = None
    chunk: Annotated[int | None, _option("N", "Tokens of a prompt that run in one step.", min=1)] = None
    parallel: Annotated[int, _option("N", "Sequences that run at once.", min=1)] = 1
    pool: Annotated[
        int | None, _option("N", "Tokens that all sequences hold together. By default, by memory.", min=1)
    ] = None
    kv: Annotated[CacheType, Option(case_sensitive=False, help="The type of the keys and values.")] = CacheType.F16
    throughput: Annotated[
        bool, Option("--throughput", help="Run faster, but let a reply depend on the other requests.")
    ] = False
    draft: Annotated[str | None, _option("N|auto", "Tokens to draft ahead, by MTP heads or --draft-model.")] = None
    draft_model: Annotated[str | None, _option("MODEL", "A smaller model with the same vocabulary.")] = None
    threads: Annotated[int | None, _option("N", "Threads of the cpu device.", "-t", "--threads", min=1, max=1024)] = (
        None
    )
    strict: Annotated[bool, Option("--strict", help="Fail when an op would have to leave its device.")] = False
    no_check: Annotated[bool, Option("--no-check", help="Skip the tests on a device's first use.")] = False
    verify: Annotated[
        float, _option("RATE", "Recheck this share of the nodes as they run, as in 0.001.", min=0, max=1)
    ] = 0.0
    disable: Annotated[
        list[str] | None, _option("FEATURE", "Route round a feature (events) or a class of work (op:linear,dtype:f16).")
    ] = None
    no_rule: Annotated[list[str] | None, _option("NAME", "Switch off a rewrite rule.")] = None

    def devices(self) -> tuple[Device, ...]:
        if self.threads:
            os.environ["CROSSTIE_THREADS"] = str(self.threads)
        return ct.find_devices(self.device)

    def refuse_unless_for_onnx(self) -> None:
        for field in fields(self):
            if field.name not in ALSO_FOR_ONNX and getattr(self, field.name) != field.default:
                raise values.UsageError(f"--{field.name.replace('_', '-')} is for language models, not ONNX files")

    def jit_options(self) -> dict[str, Any]:
        return {
            "sync": self.sync.value,
            "strict": self.strict,
            "check": not self.no_check,
            "verify": self.verify,
            "disable": [values.disabled(text) for text in self.disable or ()],
            "rules_off": values.items(*self.no_rule or ()),
        }

    def load(self, *, least_ctx: int = 0, needs_text: bool = True, must_fit: bool = True) -> Engine:
        """Mistakes in the options are found before any download."""
        draft: Any = values.draft_length(self.draft or ("auto" if self.draft_model else "0"))
        settings = self.jit_options()
        if (self.device or self.split or self.budget) and not os.path.exists(self.model):
            self._placement()
        file = _preloading_tokenizer(open_model(self.model, self.quant), needs_text)
        trained = file.metadata.integer("context_length", self.ctx or DEFAULT_CONTEXT)
        engine = load(
            file,
            **self._placement(),
            quant=self.quant,
            ctx=self.ctx or (least_ctx if least_ctx > min(trained, DEFAULT_CONTEXT) else None),
            chunk=self.chunk,
            parallel=self.parallel,
            pool=self.pool,
            kv=self.kv.value,
            throughput=self.throughput,
            draft=draft,
            draft_model=self.draft_model if draft else None,
            must_fit=must_fit,
            **settings,
        )
        values.require_known_ops(settings["disable"])
        if self.ctx and self.ctx > trained:
            note(f"The model was trained for {trained:,} tokens, so its text may be poor beyond them.")
        return engine

    def _placement(self) -> dict[str, Any]:
        devices = self.devices()
        split = None if self.split is None else values.shares(self.split, devices)
        return {"device": devices, "split": split, "budgets": values.budgets(self.budget or (), devices)}


@dataclass(frozen=True)
class OnnxOptions:
    input: Annotated[
        list[str] | None, _option("[NAME=]FILE", "An ONNX model's inputs, as .npy or .npz. Repeatable.")
    ] = None
    axis: Annotated[
        list[str] | None, _option("NAME=N", "The length of a named axis, in the inputs that are made up.")
    ] = None
    output: Annotated[Path | None, _option("FILE", "Write an ONNX model's outputs as .npz.", dir_okay=False)] = None


def _preloading_tokenizer(file: ModelFile, needs_text: bool) -> ModelFile:
    """The tokenizer is built on another thread while the devices open."""
    builder = ThreadPoolExecutor(1)
    building = builder.submit(file.load_tokenizer)
    builder.shutdown(wait=False)

    def tokenizer() -> Tokenizer | None:
        try:
            return building.result()
        except ModelFileError as error:
            if needs_text:
                raise
            note(f"Going on with token ids alone. {error}")
            return None

    return replace(file, load_tokenizer=tokenizer)


def takes_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `ModelOptions` in place of the command's first parameter."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(ModelOptions(**{field.name: given.pop(field.name) for field in fields(ModelOptions)}), **given)

    model, *shared = inspect.signature(ModelOptions).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    parameters = [model, *own, *shared]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def timeline(path: Path | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if path is None else ct.timeline(path)


def note(message: str) -> None:
    """Say something that is not a result."""
    print(message, file=sys.stderr, flush=True)

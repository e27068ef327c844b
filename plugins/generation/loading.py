"""Turns a model's files and a user's settings into an engine."""

import gc
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures import build_model
from crosstie.plugins.architectures.batch import Batch, Memory
from crosstie.plugins.architectures.model import Model
from crosstie.plugins.architectures.paged import Paged
from crosstie.plugins.files import ModelFile, open_model
from crosstie.plugins.generation.drafting import MAX_DEPTH, Drafter
from crosstie.plugins.generation.engine import Draft, Engine
from crosstie.plugins.generation.errors import GenerationError, whole_number
from crosstie.plugins.generation.executables import Executables
from crosstie.plugins.generation.fitting import Fitting
from crosstie.plugins.generation.limits import CacheType, Limits
from crosstie.plugins.generation.session import Session

Source = str | os.PathLike[str] | ModelFile

DEFAULT_CONTEXT = 4096
ACCELERATOR_CHUNK, HOST_CHUNK, UNROLLED_CHUNK = 512, 128, 16
AUTO_DEPTH = 4
MAX_PARALLEL = 256
MAX_CELLS = 2**31 - 1
_sessions = weakref.WeakSet[Session]()


def load(
    source: Source,
    device: str | ct.Device | Sequence[str | ct.Device] | None = None,
    *,
    quant: str | None = None,
    split: Sequence[float] | None = None,
    budgets: Mapping[str, int] | Mapping[ct.Device, int] | None = None,
    ctx: int | None = None,
    parallel: int = 1,
    chunk: int | None = None,
    pool: int | None = None,
    kv: CacheType = "F16",
    throughput: bool = False,
    draft: Draft = 0,
    draft_model: Source | None = None,
    drafter: str | None = None,
    must_fit: bool = True,
    sync: Literal["async", "blocking"] = "async",
    strict: bool = False,
    check: bool = True,
    certified: bool = True,
    verify: float = 0.0,
    rules_off: Iterable[str] = (),
    disable: Iterable[ct.Disabled] = (),
) -> Engine:
    """Place a model on devices and allocate its state. Weights are read when the first step needs them.

    quant: quantise the matrices of a Hugging Face model as they load.
    split, budgets: the devices' shares of the layers, or the bytes that each may use.
    ctx: the tokens that one sequence can hold. By default 4,096, or what the model was trained for if that is less.
    parallel: the sequences that can run at once.
    chunk: the tokens of a prompt that run together, which is also the unit in which a prefix is reused.
    pool: the tokens that all sequences can hold together, at least `ctx`. By default it follows the free memory.
    kv: the type of the keys and values, "F16" or "Q8_0".
    throughput: let a reply depend on what runs beside it and before it, for speed.
    draft: the tokens to guess in each step, or "auto". With a `draft_model`, 0 means "auto".
    drafter: the name of the drafter. By default `draft_model` drafts, or else the model's own heads.
    must_fit: without it, a model that is too large is placed all the same, to be planned; see `Engine.shortfall`.
    The rest are as for `ct.jit`.
    """
    if _sessions:
        # A plugin's drafter may have tied a dropped engine in a cycle, which would hold its memory against this one.
        gc.collect()
    devices, file = ct.find_devices(device), _open(source, quant)
    model = build_model(file)
    parallel = whole_number("parallel", parallel, 1, MAX_PARALLEL)
    context = whole_number("ctx", min(DEFAULT_CONTEXT, model.context) if ctx is None else ctx, 2, MAX_CELLS // parallel)
    pool = 0 if pool is None else whole_number("pool, which must hold one context,", pool, context, MAX_CELLS)
    _check_cache_type(kv, model, file)
    draft = "auto" if draft == 0 and (draft_model is not None or drafter) else draft
    depth = AUTO_DEPTH if draft == "auto" else whole_number('draft, unless it is "auto",', draft, 0, MAX_DEPTH)
    guesser = None
    if depth:
        draft_file = None if draft_model is None else _open(draft_model, quant)
        guesser = _drafter(drafter, model, file, draft_file, required=draft != "auto")
        depth = min(depth, guesser.max_depth) if guesser else 0
    options = dict(
        sync=sync,
        strict=strict,
        check=check,
        certified=certified,
        verify=verify,
        rules_off=tuple(rules_off),
        disable=tuple(disable),
    )
    chunk = _default_chunk(model, devices, options) if chunk is None else whole_number("chunk", chunk, 1)
    limits, shortfall = Limits(parallel, context, min(chunk, context), depth + 1, pool, kv), ""
    by_device = {ct.find_device(name): nbytes for name, nbytes in (budgets or {}).items()}
    try:
        limits, placement = Fitting(model, guesser, devices, split, by_device or None).fit(limits)
    except ct.OutOfMemory as error:
        if must_fit:
            raise
        limits = limits._replace(pool=pool or context)
        placement, shortfall = (devices[-1],) * len(model.blocks), str(error)
    try:
        session = Session(model, placement, limits, Executables(devices, options, throughput), pooled=True)
    except ct.OutOfMemory as error:
        if shortfall:
            raise ct.OutOfMemory(f"not even a plan's state can be allocated: {shortfall}") from error
        raise
    _sessions.add(session)
    if guesser:
        guesser.attach(session)
    engine = Engine(file, session, guesser, "auto" if draft == "auto" else depth)
    engine.shortfall = shortfall
    return engine


def _open(source: Source, quant: str | None) -> ModelFile:
    return source if isinstance(source, ModelFile) else open_model(source, quant)


def _check_cache_type(kv: str, model: Model, file: ModelFile) -> None:
    if kv not in get_args(CacheType):
        raise GenerationError(f"kv must be one of {', '.join(get_args(CacheType))}, not {kv!r}")
    caches = [memory for block in model.blocks for memory in block.mixer.memory if not memory.recurrent]
    if kv != "F16" and not (caches and all(memory.paged for memory in caches)):
        raise GenerationError(f"the layers of {file.source} keep no paged keys and values, so kv cannot be {kv}")


def _drafter(
    name: str | None, model: Model, file: ModelFile, draft_file: ModelFile | None, required: bool
) -> Drafter | None:
    offered: list[type[Drafter]] = ct.offered("crosstie_drafters")
    for kind in offered:
        if kind.name == name or (name is None and kind.suits(model, draft_file)):
            return kind(model, file, draft_file)
    if name is not None:
        raise GenerationError(f"there is no drafter {name!r}; use one of {', '.join(kind.name for kind in offered)}")
    if required:
        raise GenerationError(f"{file.source} has no heads to draft with; give a smaller model as --draft-model")
    return None


def _default_chunk(model: Model, devices: Sequence[ct.Device], options: Mapping[str, Any]) -> int:
    """The shortest chunk that costs little speed, since a shorter one means more reuse and a quicker cancel."""
    mixers = [block.mixer for block in model.blocks if any(memory.recurrent for memory in block.mixer.memory)]

    def mix(rows: int) -> Tensor:
        each_row, each_sequence = ct.zeros((1, rows), ct.i32), ct.zeros(1, ct.i32)
        batch = Batch(each_row, each_row, each_row, each_sequence, each_sequence, each_sequence, rows, rows)
        state = [_blank(memory, rows) for memory in mixers[0].memory]
        return mixers[0](ct.zeros((1, rows, model.width)), batch, state)

    for device in devices if mixers else ():
        # Without a kernel for the recurrence, a device runs it token by token, and its graph grows with the chunk.
        probe = ct.jit(mix, device, **{**options, "check": False})
        short, long = (len(probe.plan(rows).graph.nodes) for rows in (UNROLLED_CHUNK, 2 * UNROLLED_CHUNK))
        if long - short >= UNROLLED_CHUNK:
            return UNROLLED_CHUNK
    return HOST_CHUNK if all(device.synchronous for device in devices) else ACCELERATOR_CHUNK


def _blank(memory: Memory, rows: int) -> Tensor | Paged:
    cells = ct.zeros(memory.layout(1, rows, 1), memory.dtype)
    return Paged(cells, ct.zeros((1, 1), ct.i32)) if memory.paged else cells

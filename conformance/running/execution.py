"""Runs cases on a device in this process. Before each risky call it says what a crash there would mean."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from crosstie.conformance.errors import Declined, Unavailable, UsageError, Wrong
from crosstie.conformance.evidence.merging import INVALID
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import Case, Stage, parse
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.launching import MOST_DECOY_BYTES, NO_REPLAY, Verdict, attempt, blamed_tags
from crosstie.conformance.harness.lockstep import Lockstep
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.harness.trials import Trial
from crosstie.conformance.harness.variants import shared_rules, trials_of
from crosstie.conformance.running.timing import seconds_of
from crosstie.conformance.running.validity import mistake_in
from crosstie.core.contract.capabilities import DEVICE_FEATURES, REBIND, Disabled, tags_of
from crosstie.core.contract.certificates import FAILURES, Check, Result
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceLost, Error, OutOfMemory, PlanError, TraceError

WHILE_TRACING = "while tracing"
"""Starts the message of a case that failed by its own fault, before the device was asked for anything."""
_BATCH_BYTES = 2**26
_RETRIES = 3
_MOST_LATE_ERRORS = 1000
_MESSAGE_LENGTH = 600


@dataclass(frozen=True)
class Job:
    cases: tuple[str, ...]
    """Several share one compilation. A failure among them is then looked at by itself."""
    disabled: tuple[Disabled, ...] = ()
    avoid: tuple[frozenset[str], ...] = ()
    """Classes that have crashed or hung so often that trying more of them only costs time."""
    so_far: Result | None = None
    first_variant: int = 0
    """Where to go on with a case after one of its variants killed a worker."""
    attachments: Mapping[str, bytes] = field(default_factory=dict)


class Risk(NamedTuple):
    """What to record if the worker dies now: the case's result so far, and the tags that would be to blame."""

    result: Result | None
    tags: str
    next_variant: int = 0


class Ending(NamedTuple):
    """How one run of a promise ended, and the tags that it last blamed."""

    outcome: str
    message: str
    tags: str = ""


class Interrupted(Exception):
    """The job cannot go on: something raised while several cases ran together, or the device was lost."""


def settle(device: Device) -> bool:
    """Let queued work raise what it has left to raise, so that no later case is blamed. False if the device is lost."""
    for _ in range(_MOST_LATE_ERRORS):
        try:
            device.synchronize()
        except DeviceLost:
            break
        except Exception:
            continue
        return True
    return False


def with_outcome(result: Result, outcome: str, message: str, checks: Iterable[Check] = ()) -> Result:
    """Add what one variant did. The first failure speaks for the case."""
    result = result._replace(checks=tuple(dict.fromkeys((*result.checks, *checks))))
    if result.outcome in FAILURES or (outcome == "pass" and result.message):
        return result
    return result._replace(outcome=outcome, message=message[:_MESSAGE_LENGTH])


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, Error):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {place.filename.rpartition('/')[2]}:{place.lineno}: {text}"


def _kernel_in(tags: str) -> str:
    """The op and kernel among a node's tags. Empty for other tags."""
    return " ".join(tag for tag in tags.split() if tag.startswith(("op:", "kernel:"))) if "kernel:" in tags else ""


class _Planned(NamedTuple):
    result: Result
    bench: Bench
    trials: list[Trial]

    @property
    def runs_alone(self) -> bool:
        large = any(trial.offsets[None] > MOST_DECOY_BYTES for trial in self.trials)
        return bool(large or self.bench.work or self.bench.launches > 2)

    def passed(self, trial: Trial) -> list[Check]:
        special = trial.special or any(each.special for each in trial.rounds)
        return [Check(blamed_tags(node, special), "pass") for node in trial.nodes]


class Execution:
    def __init__(self, device: Device, job: Job, at_risk: Callable[[Risk], None]) -> None:
        self._device, self._job, self._at_risk = device, job, at_risk
        self._piecemeal = any(each.tags == NO_REPLAY for each in job.disabled)

    def results(self) -> Iterable[Result]:
        attachments.receive(self._job.attachments)
        batch: list[_Planned] = []
        for case in map(parse, self._job.cases):
            planned = self._plan(case) if case.family.traced else self._keep_promise(case)
            if isinstance(planned, Result):
                yield planned
            elif len(self._job.cases) == 1 or planned.runs_alone:
                yield self._alone(planned)
            else:
                batch.append(planned)
            if sum(trial.nbytes for each in batch for trial in each.trials) > _BATCH_BYTES:
                yield from self._together(batch)
                batch = []
        yield from self._together(batch)

    def _survive(self, error: Exception) -> str:
        if not settle(self._device):
            raise Interrupted(_describe(error)) from None
        return _describe(error)

    def _plan(self, case: Case) -> _Planned | Result:
        result, bench = Result(case.id, case.feature, "not run"), Bench(self._device, case.rng())
        try:
            graph = bench.record(case.family.function, **case.parameters)
        except Declined as reason:
            lost = isinstance(reason, Unavailable)
            return result._replace(outcome="not run" if lost else "unsupported", message=str(reason))
        except (TraceError, ValueError, ZeroDivisionError, IndexError, MemoryError) as error:
            raise UsageError(f"{case.id} is not a valid case: {error}") from None
        except UsageError:
            raise
        except Exception as error:
            return with_outcome(result, "crash", f"{WHILE_TRACING}: {_describe(error)}")
        if not graph.nodes and not bench.routed:
            raise UsageError(f"{case.id} is not a valid case: it has nothing to compute")
        asked = sorted({tag for node in graph.nodes for tag in tags_of(node, "")} - {"kernel:"})
        result = result._replace(tags=" ".join(asked))
        subject = f"op:{graph.nodes[0].op.name}" if len(graph.nodes) == 1 else ""
        self._at_risk(Risk(result, subject))
        try:
            trials = trials_of(bench, graph, self._job.disabled)
        except Declined as reason:
            return result._replace(outcome="unsupported", message=str(reason))
        except Exception as error:
            blamed = [Check(f"rule:{bench.rule}" if bench.rule else subject, "crash")]
            return with_outcome(result, "crash", f"while planning: {_describe(error)}", blamed)
        result = result._replace(route="decomposed" if trials[0].original else "native")
        allowed = [trial for trial in trials if not self._avoided(trial)]
        if len(allowed) < len(trials):
            result = result._replace(message="others of its class kept crashing or hanging")
        return _Planned(self._job.so_far or result, bench, allowed)

    def _avoided(self, trial: Trial) -> bool:
        return any(tags <= tags_of(node, node.kernel) for tags in self._job.avoid for node in trial.nodes)

    def _together(self, batch: Sequence[_Planned]) -> Iterable[Result]:
        trials = [trial for each in batch for trial in each.trials]
        verdicts: dict[Trial, Verdict] = {}
        if trials:
            common = frozenset.intersection(*(tags_of(node, node.kernel) for trial in trials for node in trial.nodes))
            self._at_risk(Risk(None, " ".join(sorted(common))))
            try:
                verdicts = dict(zip(trials, attempt(self._device, trials, self._piecemeal), strict=True))
            except (Unavailable, OutOfMemory, MemoryError):
                pass
            except Exception as error:
                raise Interrupted(self._survive(error)) from None
        for planned in batch:
            yield self._alone(planned, verdicts)

    def _alone(self, planned: _Planned, known: dict[Trial, Verdict] | None = None) -> Result:
        result = planned.result
        for index, trial in list(enumerate(planned.trials))[self._job.first_variant :]:
            following = index + 1 if index + 1 < len(planned.trials) else 0
            verdict = known.get(trial) if known else None
            if verdict and verdict.outcome == "pass":
                result = with_outcome(result, "pass", "", planned.passed(trial))
            else:
                result = self._examine(planned._replace(result=result), trial, following, verdict)
        if result.outcome == "pass":
            result = result._replace(message=planned.trials[0].detour)
        if planned.bench.work and result.outcome == "pass":
            amount, unit = planned.bench.work
            seconds = seconds_of(self._device, planned.trials[0], self._piecemeal)
            result = result._replace(rate=float(f"{amount / seconds:.3g}"), unit=unit)
        return result

    def _examine(self, planned: _Planned, trial: Trial, following: int, earlier: Verdict | None) -> Result:
        """Run one variant. When it has several nodes, each runs by itself first, so that the right one is blamed."""
        result, single = planned.result, len(trial.nodes) == 1
        for step in [trial] if single else trial.steps():
            node = step.nodes[0]
            risk = Risk(result, blamed_tags(node, step.special), following)
            outcome, message, special = self._verdict(step, risk, earlier if single else None)
            if outcome == "not run":
                return with_outcome(result, outcome, message)
            if outcome != "pass":
                checks = [Check(blamed_tags(node, special or step.special), outcome)]
                return with_outcome(result, outcome, f"[{node.op.name}:{node.kernel}] {message}", checks)
        if single:
            return with_outcome(result, "pass", "", planned.passed(trial))
        suspect = "" if self._piecemeal else " ".join(NO_REPLAY)
        outcome, message, _ = self._verdict(trial, Risk(result, suspect, following), earlier)
        if outcome not in FAILURES:
            return with_outcome(result, outcome, message, planned.passed(trial) if outcome == "pass" else ())
        cured = self._verdict(trial, Risk(result, "", following), None, piecemeal=True).outcome == "pass"
        kernels = sorted({f"kernel:{node.kernel} op:{node.op.name}" for node in trial.nodes})
        blamed = [suspect] if cured and suspect and outcome != "flaky" else kernels
        return with_outcome(
            result, outcome, f"only with its nodes together: {message}", [Check(t, outcome) for t in blamed]
        )

    def _verdict(self, trial: Trial, risk: Risk, earlier: Verdict | None, piecemeal: bool = False) -> Verdict:
        """A failure is tried again, and is flaky if it then passes."""
        self._at_risk(risk)
        try:
            (verdict,) = attempt(self._device, [trial], piecemeal or self._piecemeal)
        except (Unavailable, OutOfMemory, MemoryError) as error:
            return Verdict("not run", str(error))
        except Exception as error:
            return Verdict("crash", self._survive(error))
        if earlier is None:
            return self._verdict(trial, risk, verdict, piecemeal) if verdict.outcome == "wrong" else verdict
        return verdict if verdict.outcome == earlier.outcome else earlier._replace(outcome="flaky")

    def _keep_promise(self, case: Case) -> Result:
        result = Result(case.id, case.feature, "not run", "native")

        def once(*suspects: str) -> Ending:
            return self._drive(case, result, suspects)

        outcome, message, tags = once()
        if outcome not in FAILURES:
            checks = [Check(tags, outcome)] if tags else []
            return with_outcome(result._replace(route="native" if outcome == "pass" else ""), outcome, message, checks)
        if mistake := mistake_in(case):
            return result._replace(route="", message=f"{INVALID}: {mistake}"[:_MESSAGE_LENGTH])
        if outcome == "wrong" and any(once().outcome == "pass" for _ in range(_RETRIES)):
            outcome = "flaky"
        if not tags and case.family.stage:
            tags = self._departing_node(case, result)
        if not tags and case.family.stage:
            # No node is wrong by itself, so the culprit is whatever the program stops failing without.
            tries = range(1 if outcome != "flaky" else 4 * _RETRIES)
            tags = next((tag for tag in self._suspects() if all(once(tag).outcome == "pass" for _ in tries)), "")
        result = with_outcome(result, outcome, message, [Check(tags, outcome)] if tags else [])
        # A program stops at its first faulty kernel, so it runs again without that one.
        avoided: list[str] = []
        while case.family.stage is Stage.PROGRAMS and (kernel := _kernel_in(tags)) and kernel not in avoided:
            avoided.append(kernel)
            outcome, message, tags = once(*avoided)
            if outcome in FAILURES and _kernel_in(tags):
                result = with_outcome(result, outcome, message, [Check(tags, outcome)])
        return result

    def _departing_node(self, case: Case, so_far: Result) -> str:
        """The tags of the first node that departs from the oracle, when each runs by itself."""
        ending = self._drive(case, so_far, (), lockstep=True)
        return ending.tags if ending.outcome in FAILURES and _kernel_in(ending.tags) else ""

    def _drive(self, case: Case, so_far: Result, suspects: Sequence[str], lockstep: bool = False) -> Ending:
        blamed = [""]

        def blame(tags: str) -> None:
            blamed.append(tags)
            self._at_risk(Risk(so_far, tags))

        blame("")
        disabled = (*self._job.disabled, *(Disabled(frozenset(tags.split()), "it is suspected") for tags in suspects))
        rig = Rig(self._device, case.rng(), disabled, blame)
        try:
            case.family.function(replace(rig, device=Lockstep(rig)) if lockstep else rig, **case.parameters)
        except (Unavailable, OutOfMemory, MemoryError) as error:
            return Ending("not run", str(error))
        except (Declined, PlanError) as reason:
            return Ending("unsupported", str(reason))
        except UsageError:
            raise
        except Wrong as error:
            return Ending("wrong", str(error), blamed[-1])
        except Exception as error:
            return Ending("crash", self._survive(error), blamed[-1])
        return Ending("pass", rig.note, blamed[-1])

    def _suspects(self) -> list[str]:
        declared = self._device.capabilities.without(self._job.disabled)
        features = [name for name in DEVICE_FEATURES if getattr(declared, name) and name != "replay"]
        rules = [f"rule:{rule.name}" for rule in (*self._device.rules, *shared_rules())]
        return [*(f"device:{name}" for name in features), REBIND, *rules, *NO_REPLAY]

"""Makes the checks for a lowered model: the calls that `verify` makes, with the errors that it would allow."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch

from engine.backend.coreml.pte_files import PteFile
from engine.backend.executorch.samples import read_samples
from engine.graph.input_writes import written_inputs
from engine.graph.program import user_inputs
from engine.numerics.comparison import ErrorBound
from engine.numerics.statistics import distance
from engine.numerics.thresholds import SUMS_SLACK
from engine.numerics.tolerance import ElementErrors, Tolerance
from engine.runtime.checks.expectations import Checks, ExpectedCall, ExpectedOutput, digest
from engine.runtime.execution.loader import require_same_model
from engine.runtime.execution.pte import PteRunner
from engine.runtime.verification.calls.eager import ValueKey
from engine.runtime.verification.calls.schedule import MethodCall
from engine.runtime.verification.reruns import ProgramReruns, Values
from engine.runtime.verification.result import Verification
from engine.runtime.verification.verifier import Verifier

# One in each direction.
_FEWEST_RUNS = 2


def record_checks(
    programs: Mapping[str, Any], file: PteFile, atol: float | None, rtol: float | None, samples: list[Any] | None
) -> Checks:
    runner = PteRunner(file)
    require_same_model(runner, programs)
    tolerance = Tolerance(runner.precision(programs), atol, rtol)
    recorder = _Recorder(programs, runner, tolerance, read_samples(samples or [], programs))
    return Checks(tolerance.precision, digest(file.data), recorder.record(file))


def verify_and_record(
    programs: Mapping[str, Any], runner: PteRunner, samples: list[Any] | None
) -> tuple[Verification, Checks]:
    """Both in one pass, for little more than the time of `verify`. The checks are whole only if that passes."""
    tolerance = Tolerance(runner.precision(programs))
    verifier = _RecordingVerifier(programs, runner, tolerance, read_samples(samples or [], programs))
    verifier.recorded, verifier.file = [], runner.file
    return verifier.run(), Checks(tolerance.precision, digest(runner.file.data), verifier.recorded)


class _Recorder(Verifier):
    """Unlike a Verifier, it goes on after a mismatch, and where the interpreter cannot run the file."""

    _has_picks = False

    def record(self, file: PteFile) -> list[ExpectedCall]:
        recorded, interpretable = [], True
        for call in self.schedule.calls(any(self.runner.state_values(method) for method in self.programs)):
            if interpretable:
                found, followed = self._run_with_ties(call)
                call = followed.call
            else:
                self._add_to_reruns(call)
            if not (interpretable := found is not None):
                self.sums.values = {}
            comparison = self._compare(call, found or {})
            with_sums = self._judge_sums(call, found) if found and not comparison.missed else {}
            # As in `verify`, since such inputs may be unlike real ones.
            if call.seeded and (comparison.only_float16 or any(each.problem for each in with_sums.values())):
                if self.schedule.stateful:
                    break  # Later calls would start from the spoiled state.
                continue
            keys = self._returned(call, len(file.plans[call.method].outputs))
            bounds = self._bounds(call, keys, found or {})
            outputs = [self._expected(call, key, bounds.get(key), key not in comparison.missed) for key in keys]
            recorded.append(ExpectedCall(call.label, call.method, call.inputs, outputs))
        return recorded

    @cached_property
    def _unpinned(self) -> ProgramReruns:
        """Perturbed runs that make their own choices, since a device may flip others than the interpreter does."""
        return ProgramReruns(self._reference, self.runner, self.tolerance.precision)

    def _add_to_reruns(self, call: MethodCall) -> None:
        super()._add_to_reruns(call)
        self._unpinned.add(dataclasses.replace(call, picks={}), self.schedule.stateful)
        self._has_picks |= bool(call.picks)

    def _follows_a_tie(self, call: MethodCall) -> bool:
        return any(tie.call == call.label or self.schedule.stateful for tie in self.report.ties)

    def _returned(self, call: MethodCall, count: int) -> list[ValueKey]:
        """What the file's `count` outputs are. It returns the inputs that it writes before the model's outputs."""
        program = self.programs[call.method]
        written = {node.name for node in written_inputs(program.graph)}
        written |= set(program.graph_signature.user_inputs_to_mutate.values())
        inputs = [ValueKey("input", n) for n, node in enumerate(user_inputs(program)) if node.name in written]
        outputs = [key for key in call.wanted.values if key.kind == "output"]
        return inputs + outputs if len(inputs) + len(outputs) == count else outputs

    def _bounds(self, call: MethodCall, keys: list[ValueKey], found: Values) -> dict[ValueKey, ErrorBound]:
        """Uses all perturbed runs, not only those that the interpreter needs, since a device rounds differently."""
        wanted, bounds = call.wanted.values, {}
        for key in keys:
            if isinstance(wanted[key], torch.Tensor | int | float) and (want := torch.as_tensor(wanted[key])).numel():
                comparable = key in found and getattr(found[key], "shape", ()) == want.shape
                bounds[key] = ErrorBound(ElementErrors(found[key] if comparable else want, want, self.tolerance))
        discrete = [key for key, bound in bounds.items() if bound.errors.discrete]
        fixed = not call.seeded if self.tolerance.explicit else self._quantized
        for strong, rerun in ((False, discrete if fixed else list(bounds)), (True, discrete)):
            for results in self._perturbed(strong, bool(discrete) or self._follows_a_tie(call)) if rerun else ():
                for key in rerun:
                    bounds[key].add(results[key])
        return bounds

    def _perturbed(self, strong: bool, may_jump: bool) -> Iterable[Values]:
        return (self._unpinned if self._has_picks else self.reruns).perturbed(strong)

    def _needs_margin(self, bound: ErrorBound) -> bool:
        """Whether to allow what the number format may add to the perturbed runs' errors."""
        return not bound.is_met

    def _noise_of_sums(self, key: ValueKey, errors: ElementErrors) -> torch.Tensor | float:
        """What the Neural Engine's sums may add. The estimate has the size of their errors, but not the signs."""
        if not isinstance(got := self.sums.values.get(key), torch.Tensor) or got.shape != errors.got.shape:
            return 0.0
        change = distance(got, errors.got).nan_to_num(0, 0)
        if errors.discrete:
            return change
        by_row, by_column = (change.square().mean(axis, keepdim=True).sqrt() for axis in (1, 0))
        return SUMS_SLACK * torch.maximum(by_row, by_column)

    def _expected(self, call: MethodCall, key: ValueKey, bound: ErrorBound | None, accepted: bool) -> ExpectedOutput:
        """`accepted` is whether `verify` accepts the interpreter's result for this value."""
        value = call.wanted.values[key]
        if bound is None:
            return ExpectedOutput(value)
        errors, allowed, floor = bound.errors, bound.allowed, self._min_snr_db(call)
        if errors.discrete:
            floor = None
        elif self.tolerance.explicit:
            allowed, floor = torch.maximum(errors.asked, allowed) if call.seeded else errors.asked, None
        elif self._quantized:
            allowed = torch.full_like(allowed, math.inf)  # Eager has other weights, so only the SNR is judged.
        elif accepted and self._needs_margin(bound):
            allowed = allowed + errors.tolerable  # The converted ops round more often than eager's do.
        if not (self.tolerance.explicit and not errors.discrete and not call.seeded):
            allowed = allowed + self._noise_of_sums(key, errors)
        # A replay has no perturbed runs, so it cannot tell ties, or a result that cancels to zero, from noise.
        has_ties = self._follows_a_tie(call) or bound.ties.any()
        if has_ties or (bound.runs and errors.scales.size.max() <= bound.allowed.median()):
            floor = None
        return ExpectedOutput(value, allowed.flatten().float(), floor)


class _RecordingVerifier(_Recorder):
    """It makes few more perturbed runs than `verify` needs, and makes up for that with the number format's margin."""

    file: PteFile
    recorded: list[ExpectedCall]
    _state_is_spoiled = False

    def _passed(self, call: MethodCall, found: Values, excused: bool) -> None:
        self._state_is_spoiled |= excused and self.schedule.stateful
        if not (excused or self._state_is_spoiled):
            keys = self._returned(call, len(self.file.plans[call.method].outputs))
            bounds = self._bounds(call, keys, found)
            outputs = [self._expected(call, key, bounds.get(key), accepted=True) for key in keys]
            self.recorded.append(ExpectedCall(call.label, call.method, call.inputs, outputs))

    def _perturbed(self, strong: bool, may_jump: bool) -> Iterable[Values]:
        count = None if may_jump else max(len(self.reruns.perturbed_runners), _FEWEST_RUNS)
        return itertools.islice(super()._perturbed(strong, may_jump), count)

    def _needs_margin(self, bound: ErrorBound) -> bool:
        return True

"""Verifies a whole lowered program against eager PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from engine.backend.executorch.samples import Sample, read_samples
from engine.errors import EngineError, first_line
from engine.graph.evaluation.eager import identical
from engine.graph.evaluation.quantization_ties import FollowingSteps, StepRecorder
from engine.graph.op_groups import is_in_group, ops_in_group
from engine.graph.program import user_inputs
from engine.numerics import thresholds
from engine.numerics.comparison import Comparison, is_all_nan
from engine.numerics.interpreter.execution import InvalidProgram, NotChecked, all_of, is_compressed
from engine.numerics.perturbation import NARROW
from engine.numerics.statistics import top1_agreement
from engine.numerics.tolerance import Difference, Tolerance, relative_error
from engine.runtime.execution.delegates import EdgeFault, EmptyResult
from engine.runtime.execution.edge import EdgeRunner
from engine.runtime.execution.loader import runner_for
from engine.runtime.execution.portable import check_portable
from engine.runtime.execution.runner import BufferValue, Runner
from engine.runtime.verification.buffers import WrittenRows
from engine.runtime.verification.calls.eager import ValueKey
from engine.runtime.verification.calls.reference import Reference
from engine.runtime.verification.calls.schedule import CallSchedule, MethodCall
from engine.runtime.verification.compression.limits import LossOptions
from engine.runtime.verification.compression.loss import LossMeter
from engine.runtime.verification.compression.weight_origins import match_weights
from engine.runtime.verification.diagnosis.culprit import float16_culprit, semantic_culprit, stale_state
from engine.runtime.verification.neural_engine_sums import SimulatedSums, SumsVerdict
from engine.runtime.verification.outputs import are_logits, output_names
from engine.runtime.verification.reruns import ProgramReruns, Values, keyed_values, run_lowered
from engine.runtime.verification.result import Culprit, OutputComparison, Verification
from engine.runtime.verification.ties import FollowedCall, LoweredChoices, follow_ties


def verify_lowered(program: Any, lowered: Any, tolerance: Tolerance, thorough: bool = True) -> Verification:
    """Verifies `lowered`, the edge program made from `program`.

    Without `thorough`, it generates no inputs, does not diagnose a mismatch, and does not run the portable kernels.
    """
    return verify_methods({"forward": program}, lambda: EdgeRunner({"forward": lowered}), tolerance, None, thorough)


def verify_shipped(
    programs: Mapping[str, Any],
    lowered: Any,
    atol: float | None,
    rtol: float | None,
    samples: list[Any] | None,
    loss: LossOptions | None = None,
) -> Verification:
    """Verifies a finished lowering, at the precision given by its own compile specs."""
    read = read_samples(samples or [], programs)
    try:
        runner = runner_for(lowered, programs)
    except NotChecked as error:
        return Verification("fp16", 0, not_checked=[str(error)])
    tolerance = Tolerance(runner.precision(programs), atol, rtol)
    report = Verifier(programs, runner, tolerance, read, loss=loss).run()
    if others := [method for method in runner.delegates if method not in programs and runner.delegates[method]]:
        report.notes.append(f"the model has no {', '.join(others)}, so that part of the lowered program was not run")
    return report


def verify_methods(
    programs: Mapping[str, Any],
    load: Callable[[], Runner],
    tolerance: Tolerance,
    samples: list[Any] | None,
    thorough: bool = True,
    loss: LossOptions | None = None,
) -> Verification:
    read = read_samples(samples or [], programs)
    try:
        runner = load()
    except NotChecked as error:
        return Verification(tolerance.precision, 0, not_checked=[str(error)])
    except EngineError:
        raise
    except ValueError as error:  # coremltools rejects what it saved.
        return Verification(tolerance.precision, 0, faults=[f"a saved delegate is no valid MIL: {first_line(error)}"])
    return Verifier(programs, runner, tolerance, read, thorough, loss).run()


class Verifier:
    """Stops at the first call with a mismatch, since the state of later calls would be wrong too."""

    def __init__(
        self,
        programs: Mapping[str, Any],
        runner: Runner,
        tolerance: Tolerance,
        samples: Sequence[Sample] = (),
        thorough: bool = True,
        loss: LossOptions | None = None,
    ) -> None:
        delegates = [delegate for method in programs for delegate in runner.delegates[method].values()]
        self._delegates, self._loss = delegates, loss or LossOptions()
        self._matched = match_weights(programs, delegates)
        self._reference = reference = Reference(programs, runner, self._matched.values)
        self._widened = reference.widened
        self.programs, self.runner, self.tolerance, self.thorough = programs, runner, tolerance, thorough
        self.report = Verification(tolerance.precision, len(delegates))
        enumerated = {method: runner.enumerated(method) for method in programs}
        self.schedule = CallSchedule(reference, samples, enumerated, self.report.notes, seeds=thorough)
        self.reruns = ProgramReruns(reference, runner, tolerance.precision)
        # Whether the reference may have other weights than the file, so that only the signal to noise is judged.
        self._quantized = not self._matched.is_exact
        self._meter: LossMeter | None = None
        self.sums = SimulatedSums(runner, delegates, tolerance)
        self.report.simulated_products = len(self.sums.ops)
        # Whether a delegate contradicted its own declarations. That is diagnosed like a wrong value.
        self._invalid = False
        # The method that last wrote each of eager's buffers.
        self._writers: dict[Any, str] = {}
        # By method and output: whether any call gave a result that is not all NaN.
        self._has_non_nan: dict[tuple[str, int], bool] = {}

    def run(self) -> Verification:
        report = self.report
        self._read_delegates()
        self._meter = self._loss_meter() if self.thorough else None
        holds_state = any(self.runner.state_values(method) for method in self.programs)
        if all(map(self._verify_call, self.schedule.calls(holds_state))):
            for (method, position), has_non_nan in self._has_non_nan.items():
                if not has_non_nan:
                    output = self._with_method(method, f"output {position}")
                    report.not_checked.append(f"{output} is NaN in eager on every call, which proves nothing")
        if self.thorough:
            faults, untried = check_portable(self.runner.cpu_calls.values())
            report.faults += faults
            report.not_checked += untried
        report.compression = self._meter.result() if self._meter else None
        report.exceeded = self._loss.exceeded(report.compression)
        report.notes[:] = dict.fromkeys(report.notes)
        return report

    def _loss_meter(self) -> LossMeter | None:
        if original := self._loss.original:
            return LossMeter(original, self.runner, match_weights(original, self._delegates))
        if self._matched.values:
            return LossMeter(self.programs, self.runner, self._matched)
        if any(is_compressed(op) for delegate in self._delegates for op in delegate.saved.function.operations):
            problem = "the model is compressed already; give the float one as original= (--original) to see the loss"
            (self.report.not_checked if self._loss.has_limits else self.report.notes).append(problem)
        return None

    def _with_method(self, method: str, text: str) -> str:
        return f"{method}: {text}" if len(self.programs) > 1 else text

    def _read_delegates(self) -> None:
        self.report.faults += self.runner.memory_faults()
        for method in self.programs:
            for number, delegate in enumerate(self.runner.delegates[method].values()):
                which = self._with_method(method, f"delegate {number}")
                self.report.faults += [f"{which}: {fault}" for fault in delegate.faults()]
                if empty := [name for name, shape in delegate.saved.default_shapes.items() if 0 in shape]:
                    problem = f"the runtime warms it up at its default shape, where `{empty[0]}` is empty"
                    self.report.notes.append(f"{which}: {problem}; give each Dim a min of at least 1")
        if self._widened:
            self.report.notes.append("the lowering widened the model's bfloat16, so eager ran in float32 too")
        if self._quantized:
            self.report.notes.append(
                "some quantized weights were not found in the model, so only the signal to noise is judged"
            )

    def _verify_call(self, call: MethodCall) -> bool:
        report = self.report
        held = self.runner.state_values(call.method)
        found, followed = self._run_with_ties(call)
        call = followed.call
        if found is None:
            if self.thorough and report.faults and self._invalid:
                report.culprit = self._culprit(call, held, False, math.inf)
            return False
        if self._meter and call.is_given:
            self._meter.add(call, found)
        comparison = self._compare(call, found)
        # Generated inputs may be unrealistic, so a mismatch caused only by float16 is a note, not a failure.
        excused = call.seeded and comparison.only_float16
        differences = {
            key: dataclasses.replace(each, near_ties=each.near_ties + followed.changed.get(key, 0))
            for key, each in comparison.differences.items()
        }
        if excused:
            differences = {key: dataclasses.replace(each, passed=True, problem="") for key, each in differences.items()}
        with_sums = self._judge_sums(call, found) if not comparison.missed else {}
        report.outputs += self._rows(call, found, differences, with_sums)
        self._add_notes(call, found, excused)
        if missed := [place for place, difference in differences.items() if not difference.passed]:
            if problem := self.reruns.problem:
                report.notes.append(
                    f"the model fails when its values are rounded, so the tolerance may be too tight: {problem}"
                )
            if self.thorough:
                miss = max(relative_error(found[place], call.wanted.values[place], self.tolerance) for place in missed)
                report.culprit = self._culprit(call, held, comparison.only_float16, miss)
            return False
        if not self._accepts_sums(call, with_sums.values()):
            return False
        excused |= any(verdict.problem for verdict in with_sums.values())
        self._writers |= {self.schedule.eager.slot(call.method, name): call.method for name in call.wanted.changed}
        self._passed(call, found, excused)
        return True

    def _run_with_ties(self, call: MethodCall) -> tuple[Values | None, FollowedCall]:
        """Runs the lowered program, and then eager again if the two may have met a tie."""
        steps, choices = StepRecorder(ops_in_group("MIL_ACTIVATION_QUANTIZERS")), LoweredChoices()
        self.runner.inspect(all_of(steps if self.sums.ops else steps.record_codes, choices.in_coreml), choices.on_cpu)
        found, followed = self._run(call), FollowedCall(call)
        if found is not None and steps.codes:
            with FollowingSteps(steps):
                followed = FollowedCall(self.schedule.repeated(call))
        if found is not None and choices:
            with FollowingSteps(steps) if steps.codes else contextlib.nullcontext():
                followed = follow_ties(self.schedule, followed.call, choices, self.tolerance.precision)
        if found is not None:
            self.sums.run(self.programs[call.method], followed.call, steps)
        self.report.ties += followed.ties
        self._add_to_reruns(followed.call)
        return found, followed

    def _judge_sums(self, call: MethodCall, found: Values) -> dict[ValueKey, SumsVerdict]:
        if not self.sums.ops:
            return {}
        written, floor = WrittenRows(self.reruns, found, call.wanted.values, self.sums.values), self._min_snr_db(call)
        found, wanted, summed = map(written, (found, call.wanted.values, self.sums.values))
        return {key: self.sums.judge(summed.get(key, found[key]), found[key], wanted[key], floor) for key in found}

    def _accepts_sums(self, call: MethodCall, verdicts: Collection[SumsVerdict]) -> bool:
        """Names the op behind a loss. Generated inputs say nothing about how large or small real products are."""
        report, fails = self.report, any(verdict.problem for verdict in verdicts)
        if call.seeded:
            note = "the Neural Engine's simulated sums are inaccurate on these generated inputs"
            report.notes += [f"{call.label}: {note}; give samples to check them on real ones"] * fails
            return True
        is_news = fails or (any(verdict.is_loss for verdict in verdicts) and not report.warnings)
        if is_news and self.thorough and (blamed := self.sums.blame(call.label)):
            report.culprit = blamed[0] if fails else None
            report.warnings += [] if fails else [blamed[1]]
        return not fails

    def _add_to_reruns(self, call: MethodCall) -> None:
        self.reruns.add(call, self.schedule.stateful)

    def _passed(self, call: MethodCall, found: Values, excused: bool) -> None:
        """A subclass may keep the calls that pass."""

    def _compare(self, call: MethodCall, found: Values) -> Comparison:
        written, floor = WrittenRows(self.reruns, found, call.wanted.values), self._min_snr_db(call)
        found, wanted = written(found), written(call.wanted.values)
        return Comparison(found, wanted, self.tolerance, written, floor, call.seeded, self._quantized)

    def _min_snr_db(self, call: MethodCall) -> int | None:
        if self._quantized:
            return thresholds.MIN_SNR_DB_GENERATED if call.seeded else thresholds.MIN_SNR_DB
        # A model that itself computes in 16 bits is no reference for precision.
        coarse = call.method not in self._widened and _computes_in_16_bits(self.programs[call.method])
        return thresholds.MIN_SNR_DB if self.tolerance.precision == "fp16" and not coarse and not call.seeded else None

    def _run(self, call: MethodCall) -> Values | None:
        """Returns the outputs, the inputs that either side mutated, and the buffers, or None if the call fails."""
        try:
            results = run_lowered(self.runner, call.method, call.inputs)
            found = keyed_values(self.runner, self.programs[call.method], call, *results)
        except NotChecked as error:
            (self.report.notes if call.seeded else self.report.not_checked).append(f"{call.label}: {error}")
        except EmptyResult as error:
            (self.report.notes if call.seeded else self.report.faults).append(f"{call.label}: {error}")
        except (InvalidProgram, EdgeFault) as error:
            self.report.faults.append(f"{call.label}: {error}")
            self._invalid = isinstance(error, InvalidProgram)
        except (RuntimeError, IndexError, ValueError) as error:
            problem = f"an op outside Core ML fails on what it is given: {first_line(error)}"
            self.report.faults.append(f"{call.label}: {problem}")
        else:
            for position, given in enumerate(call.inputs):
                place = ValueKey("input", position)
                if identical(found[place], given) and identical(call.wanted.values[place], given):
                    del found[place]
            return found
        return None

    def _rows(
        self,
        call: MethodCall,
        found: Values,
        differences: dict[ValueKey, Difference],
        with_sums: dict[ValueKey, SumsVerdict],
    ) -> list[OutputComparison]:
        """Returns the report's rows. Only the worst buffer is listed, since a language model has dozens."""
        program, rows, buffers = self.programs[call.method], [], []
        names = output_names(program)
        for place, difference in differences.items():
            row = OutputComparison(call.label, place.key, **vars(difference), kind=place.kind)
            if verdict := with_sums.get(place):
                problem = "" if call.seeded else verdict.problem
                row = dataclasses.replace(row, neural_engine_snr_db=verdict.snr_db, passed=not problem, problem=problem)
            if place.kind == "buffer":
                position = program.graph_signature.buffers.index(place.key)
                buffers.append(dataclasses.replace(row, output=position, name=place.key))
            elif place.kind == "input":
                rows.append(dataclasses.replace(row, name=user_inputs(program)[place.key].name))
            else:
                got, want, name = found[place], call.wanted.values[place], names[place.key]
                scores = _are_scores(got, want) and are_logits(program, place.key, name)
                rows.append(dataclasses.replace(row, name=name, top1=top1_agreement(got, want) if scores else None))
        return rows + sorted(buffers, key=lambda row: (row.passed, not row.error, row.snr_db or 0))[:1]

    def _add_notes(self, call: MethodCall, found: Values, excused: bool) -> None:
        notes = self.report.notes
        for place, want in call.wanted.values.items():
            if place.kind == "output":
                key, empty = (call.method, place.key), is_all_nan(want)
                self._has_non_nan[key] = self._has_non_nan.get(key, False) or not empty
                if empty and not call.seeded:
                    notes.append(f"{call.label}: output {place.key} is all NaN in eager, so this call proves nothing")
        for name in call.wanted.changed:
            if ValueKey("buffer", name) not in found:
                notes.append(
                    self._with_method(call.method, f"the lowered program holds no `{name}`, so it was not compared")
                )
        if excused:
            problem = "the program is right in float32, but float16 is inaccurate on these generated inputs"
            notes.append(f"{call.label}: {problem}; give samples to check it on real ones")

    def _culprit(self, call: MethodCall, held: list[BufferValue], only_float16: bool, miss: float) -> Culprit:
        slots = {name: self.schedule.eager.slot(call.method, name) for name in call.wanted.before}
        writers = {name: self._writers[slot] for name, slot in slots.items() if slot in self._writers}
        if stale := stale_state(self.programs[call.method], call, held, writers):
            return stale
        calls = self.runner.delegate_calls
        if only_float16:
            return float16_culprit(calls)
        return semantic_culprit(self.programs[call.method], call, calls, self.tolerance, miss, self._quantized)


def _computes_in_16_bits(program: Any) -> bool:
    return any(_dtype(node) in NARROW and not _stores_float16(program, node) for node in program.graph.nodes)


def _stores_float16(program: Any, node: Any) -> bool:
    """Whether it is a float16 buffer, or only moves values, as the ops around such a cache do."""
    is_buffer = node.name in program.graph_signature.inputs_to_buffers
    moves = any(is_in_group(node, group) for group in ("VALUE_COPIES", "INDEXED_WRITES", "OVERWRITES"))
    return _dtype(node) == torch.float16 and (is_buffer or moves)


def _dtype(node: Any) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _are_scores(got: Any, want: Any) -> bool:
    tensors = torch.is_tensor(got) and torch.is_tensor(want) and got.shape == want.shape
    return tensors and want.is_floating_point() and want.dim() > 0 and want.shape[-1] > 1 and want.numel() > 0

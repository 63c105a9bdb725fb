"""The steps of an export: load, trace, lower through the one pipeline, verify, and write the folder."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.backend.coreml import specs
from engine.backend.coreml.pte_files import PteFile, read_pte
from engine.backend.executorch.samples import read_samples
from engine.driver.export import agreement
from engine.driver.export import manifest as names
from engine.driver.export.calibration import calibration_for
from engine.driver.export.folder import new_folder
from engine.driver.export.inference.session import copied_results
from engine.driver.export.modules.bookkeeping import POSITION_RULES, WRITE_RULES, mark_bookkeeping
from engine.driver.export.modules.cache import CacheBuffers
from engine.driver.export.modules.padding import PADDING_RULES
from engine.driver.export.rehearsal import rehearse
from engine.driver.export.result import Export
from engine.driver.export.tasks.base import Caller, Method, Task
from engine.driver.export.tasks.encoder_decoder import SpeechToText
from engine.driver.export.tasks.text_generation import TextGeneration
from engine.driver.pipeline.lowering import configure_lowering
from engine.errors import EngineError, LoweringError, first_line
from engine.graph.planning.weight_summary import describe_weights
from engine.language.rules.loader import read_rules
from engine.language.rules.ruleset import RuleSet
from engine.numerics.interpreter.fixed_point import estimated_for
from engine.numerics.thresholds import SUMS_LOSS_DB
from engine.reports.neural_engine.op_support import products_on_neural_engine
from engine.reports.page.document import render_page
from engine.reports.saved_plan import MethodAnswers, SavedPlan
from engine.runtime.checks.expectations import digest
from engine.runtime.checks.file_format import write_checks
from engine.runtime.checks.recorder import verify_and_record
from engine.runtime.execution.interpreted_file import InterpretedProgram
from engine.runtime.execution.pte import PteRunner
from engine.runtime.verification.compression.limits import LossOptions
from engine.runtime.verification.result import CompressionLoss, Verification

# The lowered modules hold a copy of the weights, and so does a quick interpreter. Above this many, we do without.
_MOST_WEIGHTS_KEPT_TWICE = 200_000_000
_FEW_WEIGHTS = 10_000_000


def export_task(
    task: Task,
    folder: Path,
    rules: RuleSet,
    options: Mapping[str, Any],
    limits: LossOptions,
    recorded_options: dict[str, Any],
    step: Callable[[str], None],
) -> Export:
    if limits.max_kl is not None and not task.predicts_tokens:
        raise EngineError(f"--max-kl needs a model that writes tokens, and this one is for {task.name}; use --min-db")
    step("running the published model")
    agreement.check_methods(task)
    rehearse(task)
    _free_copies(task)
    samples, reference = _samples(task, options.get("samples")), agreement.published_results(task)

    step("exporting with torch.export")
    options, family = task.lowering_options(options), type(task.model).__name__
    programs = {name: _traced(method, family, _is_float16(options)) for name, method in task.methods.items()}
    read_samples(samples, programs)  # Reports a mistake in the samples before the slow lowering.

    own = {"samples": samples, "shapes": task.enumerated_shapes, "constants": task.constants, "explains": True}
    own["writes_in_place"] = WRITE_RULES in task.rule_files
    if options.get("weights") or options.get("max_size") or any(rule.spec.weights for rule in rules):
        step("making inputs to compress the weights on")
        own["calibration"] = calibration_for(task, programs, options.get("samples"))

    step("lowering to Core ML")
    answers, pte, modules = _lowered(task, programs, rules, {**options, **own}, recorded_options)
    _free_copies(task)

    # The parsed file has its own copy of the weights, so the bytes wait on disk while the checks need the memory.
    with tempfile.TemporaryFile() as spool:
        spool.write(pte)
        file = dataclasses.replace(read_pte(pte, names.MODEL), data=b"")
        del pte

        step("verifying the samples")
        runner = PteRunner(file, modules)
        verification, checks = verify_and_record(programs, runner, samples + task.later_calls())
        if not verification.passed:
            raise LoweringError(f"verification did not pass, so {folder} was not written\n{verification}")
        if verification.compression:
            agreement.take_stored_weights(task, programs, runner)
        del runner
        _free_copies(task)

        step("comparing with the published model")
        # The conversion is judged with the file's weights. What those cost is measured apart.
        judged = agreement.published_results(task) if verification.compression else reference
        figures: list[float] = []
        loss = None
        for with_sums in (False, True)[: 1 + bool(verification.simulated_products)]:
            examples = task.for_sums(reference.examples) if with_sums else reference.examples
            rows = _rows_of(task, file, with_sums, examples)
            _free_copies(task)
            what = names.MODEL + " with the Neural Engine's simulated sums" * with_sums
            parts = zip(task.parts(rows), task.parts(judged.rows[: len(rows)]), strict=True)
            stretches = [stretch for part in parts for stretch in task.stretches(*part)]
            figures.append(min(agreement.require_agreement(what + where, got, want) for where, got, want in stretches))
            if verification.compression and not with_sums:
                loss = agreement.compression_loss(task, rows, reference.rows, verification.compression.layers)
                if exceeded := limits.exceeded(loss):
                    raise LoweringError(f"on inputs that were not samples, {exceeded[0]}; {folder} was not written")
        del file
        spool.seek(0)
        pte = spool.read()
    checks = dataclasses.replace(checks, pte_sha256=digest(pte))

    files = {
        names.MODEL: pte,
        names.PLAN: answers.to_json().encode(),
        names.REPORT: render_page(answers).encode(),
    }
    if isinstance(task, SpeechToText):
        step("lowering the mel step")
        files[names.PREPROCESSOR] = _mel_step(task, answers.plans[0].target)

    step(f"writing {folder}")
    with new_folder(folder, task.manifest) as new:
        task.save_settings(new)
        for name, content in files.items():
            (new / name).write_bytes(content)
        with (new / names.CHECKS).open("wb") as stream:
            write_checks(checks, stream)
    shares = {method.plan.method: _neural_engine_share(method) for method in answers.methods}
    notes = task.notes + _compression_notes(answers, loss) + _warnings(answers)
    notes += _warning_of_sums(task, verification, figures)
    return Export(
        folder,
        task.manifest,
        len(pte),
        answers.plans,
        shares,
        figures[0],
        verification,
        notes,
        loss,
        *figures[1:],
    )


def _samples(task: Task, given: list[Any] | None) -> list[Any]:
    """A user's sample is a text, the path of a sound or a picture, or a call as the other commands take it."""
    if given is None:
        return task.calls_for(task.own_examples()[0])
    calls: list[Any] = []
    for position, sample in enumerate(given):
        try:
            is_call = not isinstance(sample, str | os.PathLike)
            calls += task.fitted(sample) if is_call else task.calls_for(task.example(sample))
        except EngineError as error:
            raise EngineError(f"samples[{position}]: {error}") from None
    return calls


def _is_float16(options: Mapping[str, Any]) -> bool:
    return (
        specs.precision_of(options.get("compile_specs") or specs.specs_for(options.get("precision", "fp16"))) == "fp16"
    )


def _traced(method: Method, family: str, in_float16: bool = False) -> Any:
    if cache := next((each for each in method.module.children() if isinstance(each, CacheBuffers)), None):
        cache.clear(in_float16)
    try:
        program = torch.export.export(method.module, method.example, dynamic_shapes=method.dynamic_shapes)
    except Exception as error:
        raise LoweringError(
            f"{family} is not supported, since torch.export cannot trace it with fixed shapes "
            f"({first_line(error, 160)}). Write its methods by hand, and use `engine lower`"
        ) from error
    if cache:
        mark_bookkeeping(program)
    return program


def _lowered(
    task: Task, programs: dict[str, Any], rules: RuleSet, options: dict[str, Any], recorded_options: dict[str, Any]
) -> tuple[SavedPlan, bytes, dict[str, list[Any]] | None]:
    """The plan, the file, and each method's lowered modules, which let `verify` trace a mismatch to its node."""
    if len(task.enumerated_shapes) > 1:  # ExecuTorch enumerates several inputs only from iOS 18.
        if rules.target and rules.target < 18:
            raise EngineError(f"--shapes needs iOS18 for a model with several inputs, not iOS{rules.target}")
        rules = rules if rules.target else read_rules(["ios18", rules])
    if POSITION_RULES in task.rule_files and not (rules.target or options.get("compile_specs")):
        rules = read_rules(["ios18", rules])  # The oldest target would widen the float16 cache on every call.
    lowering = configure_lowering(programs, read_rules([rules, *task.rule_files]), **options)
    if lowering.failure:
        raise LoweringError(lowering.failure)
    _free_copies(task)
    answers = lowering.answers(task.manifest.source, recorded_options)
    if task.model.num_parameters() <= _MOST_WEIGHTS_KEPT_TWICE:
        return answers, lowering.pte.buffer, lowering.delegates
    for module in itertools.chain(*lowering.delegates.values()):
        module.original_module.state_dict.clear()  # The libraries' caches keep the module itself alive.
    _free_copies(task)
    return answers, lowering.pte.buffer, None


def _free_copies(task: Task) -> None:
    """Each step leaves copies of the weights in reference cycles. For a small model, finding them is not worth it."""
    if task.model.num_parameters() > _FEW_WEIGHTS:
        gc.collect()


def _rows_of(task: Task, file: PteFile, with_sums: bool, examples: list[Any]) -> Tensor:
    call = _interpreted(file, with_sums, widens_once=task.model.num_parameters() <= _MOST_WEIGHTS_KEPT_TWICE)
    return torch.cat([task.result(call, example) for example in examples])


def _interpreted(file: PteFile, with_sums: bool = False, widens_once: bool = False) -> Caller:
    program = InterpretedProgram(file)
    if widens_once:
        program.runner = program.runner.for_many_calls()
    if with_sums:
        saved = [each.saved for own in program.runner.delegates.values() for each in own.values()]
        program.runner = program.runner.with_arithmetic(estimated_for(products_on_neural_engine(saved)))

    def call(method: str, *inputs: Tensor) -> Any:
        return copied_results(program(method, *inputs))

    return call


def _mel_step(task: SpeechToText, target: str) -> bytes:
    """It is float32 and takes none of the options, since the power of a sound spans more than float16's range."""
    programs = {"forward": _traced(task.mel_step(), "the mel step")}
    lowering = configure_lowering(programs, read_rules([target.lower(), PADDING_RULES]), precision="fp32", fix=True)
    file, sound = read_pte(lowering.pte.buffer, names.PREPROCESSOR), task.sounds[-1]
    agreement.require_agreement(file.name, _interpreted(file)("forward", sound), task.published_features(sound))
    return file.data


def _neural_engine_share(method: MethodAnswers) -> float | None:
    """Of all the method's work, also that outside Core ML. None if the prediction failed."""
    if method.prediction_error:
        return None
    summary = method.plan.summary
    return (method.outlook.estimated_share if method.outlook else 0) * summary.flops_in_coreml / (summary.flops or 1)


def _compression_notes(answers: SavedPlan, loss: CompressionLoss | None) -> list[str]:
    if loss is None:
        return []
    notes = describe_weights([weight for plan in answers.plans for weight in plan.weights], unfolded=False)
    notes += [f"Of the compressed layers, {layer.module} costs most." for layer in loss.layers[:1]]
    return notes + ["warning: compression loses much; --min-db and --max-kl set a limit"] * loss.is_large


def _warnings(answers: SavedPlan) -> list[str]:
    findings = (finding for plan in answers.plans for node in plan.nodes for finding in node.findings)
    reasons = {finding.rule: finding.reason for finding in findings if finding.verdict == "warn"}
    return [f"warning: {rule}: {reason}" for rule, reason in reasons.items()]


def _warning_of_sums(task: Task, verification: Verification, figures: list[float]) -> list[str]:
    """One token's figure moves by several dB with any change of rounding, so a language model's whole text decides."""
    costs_little = isinstance(task, TextGeneration) and figures[-1] >= figures[0] - SUMS_LOSS_DB
    return [f"warning: {each.detail}" for each in verification.warnings[:1] if each.certain or not costs_little]

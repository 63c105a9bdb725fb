"""`engine ane`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, Step, flag_of, is_saved_plan, with_choices
from engine.cli.options import MODEL_OR_PLAN_HELP, Allow, FailOn, Format, OutputFormat, Verbose, ids
from engine.errors import EngineError
from engine.language.rules.loader import read_rules
from engine.reports.neural_engine.device_reports import read_report
from engine.reports.neural_engine.eligibility import Eligibility
from engine.reports.neural_engine.result import answer_for
from engine.reports.neural_engine.source_lines import take_lines
from engine.reports.saved_plan import read_saved_plan
from engine.terminal import counted, plain

_OPTIONS_FOR_CONVERTED_FILES = ("rules", "ignore", "precision", "trial", "chip", "os")


@with_choices
def ane(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_OR_PLAN_HELP} Or a .pte or .mlpackage.")],
    choices: LoweringOptions,
    measured: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A device's analytics.mil, Xcode's .mlperf report, or the output of ExecuTorch's "
            "coreml_compute_plan.py. May be repeated.",
        ),
    ] = None,
    draft_rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a rule for each op where --measured disagrees.")
    ] = None,
    plan_file: Annotated[
        Path | None,
        typer.Option("--plan", metavar="FILE.json", help="The saved plan of a .pte, for its source lines."),
    ] = None,
    fail_on: FailOn = None,
    allow: Allow = None,
    every_op: Annotated[bool, typer.Option("--all", help="List every MIL op.")] = False,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Predict which ops are eligible for the Neural Engine, and which of them Core ML will send there."""
    with console.working(verbose) as step:
        allowed = choices.allowed(model, allow, fail_on)
        device, reports = choices.device, [read_report(path) for path in measured or ()]
        if draft_rules:
            if not reports:
                raise EngineError("--draft-rules drafts from a device's report; give one with --measured")
            console.check_unwritten(draft_rules, model)
        found = answer_for(_judge(model, choices, plan_file, step), device, reports)
        if draft_rules and found.drafts:
            console.write_text(draft_rules, found.draft_rules())
    wrote = f"wrote {counted(len(found.drafts), 'draft')} to {draft_rules}" if found.drafts else "nothing was drafted"
    ending = plain(f"\n\n{wrote}") if draft_rules else ""
    console.show(output_format, lambda: found.describe(every_op, not draft_rules) + ending, found.to_dict)
    failed = {(f.verdict, f.rule) for op in found.prediction.ops for f in op.findings if f.verdict in (fail_on or ())}
    console.finish([f"{verdict} by {rule}" for verdict, rule in sorted(failed) if rule not in allowed])


def _judge(model: str, choices: LoweringOptions, plan_file: Path | None, step: Step) -> Eligibility:
    if Path(model).suffix in (".pte", ".mlpackage"):
        planned = plan_file and read_saved_plan(plan_file).neural_engine()
        result = _judge_file(model, choices, step)
        if planned:
            take_lines(result, planned, str(plan_file))
        return result
    if plan_file:
        raise EngineError(f"--plan gives source lines to a .pte or an .mlpackage, and {model} has its own")
    if is_saved_plan(model):  # A saved plan can predict for any device.
        choices = replace(choices, chip=None, os=None)
    return choices.answers(model, step, explains=False).neural_engine()


def _judge_file(model: str, choices: LoweringOptions, step: Step) -> Eligibility:
    rules, given = read_rules(choices.rules), choices.given()
    # A package does not hold its compute units; the app chooses them.
    units = given.pop("compute_units", None) if Path(model).suffix == ".mlpackage" else None
    if too_late := [name for name in given if name not in _OPTIONS_FOR_CONVERTED_FILES]:
        raise EngineError(f"{model} is already converted; use {flag_of(too_late[0])} when lowering it")
    if not Path(model).exists():
        raise EngineError(f"{model}: no such file")
    choices.validate()
    step("reading the converted program")
    from engine.backend.executorch.settings import Settings
    from engine.reports.neural_engine.op_support import judge_file

    return judge_file(Path(model), Settings(rules, ignore=ids(choices.ignore)), units and units.value)

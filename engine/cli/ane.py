"""`engine ane`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from engine.ane.eligibility import Eligibility
from engine.ane.text import describe_eligibility
from engine.cli import console
from engine.cli.choices import Choices, Step, with_choices
from engine.cli.options import (
    MODEL_OR_PLAN_HELP,
    FailOn,
    Format,
    OutputFormat,
    Verbose,
    ids,
)
from engine.errors import EngineError, LoweringError
from engine.rules.loading import read_rules


@with_choices
def ane(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_OR_PLAN_HELP} Or a .pte or .mlpackage.")],
    choices: Choices,
    fail_on: FailOn = None,
    every_op: Annotated[bool, typer.Option("--all", help="List every MIL op.")] = False,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Predict which ops are eligible for the Neural Engine."""
    with console.working(verbose) as step:
        judge = _judge_file if Path(model).suffix in (".pte", ".mlpackage") else _judge_model
        result = judge(model, choices, step)
    console.show(output_format, lambda: describe_eligibility(result, every_op), result.to_dict)
    found = {(f.verdict, f.rule) for op in result.ops for f in op.findings if f.verdict in (fail_on or ())}
    console.finish([f"{verdict} by {rule}" for verdict, rule in sorted(found)])


def _judge_model(model: str, choices: Choices, step: Step) -> Eligibility:
    saved = choices.answers(model, step, explains=False)
    if result := saved.eligibility():
        return result
    if saved.failure:
        raise LoweringError(saved.failure)
    raise EngineError(f"{model} holds no Neural Engine findings; save it with --plan")


def _judge_file(model: str, choices: Choices, step: Step) -> Eligibility:
    rules = read_rules(choices.rules)
    if too_late := [
        name for name in choices.given() if name not in ("rules", "ignore", "precision", "trial", "chip", "os")
    ]:
        raise EngineError(f"{model} is already converted; use --{too_late[0].replace('_', '-')} when lowering it")
    step("reading the converted program")
    from engine.ane.judging import judge_saved
    from engine.coreml.packages import read_file
    from engine.executorch.settings import Settings

    return judge_saved(read_file(Path(model)), Settings(rules, ignore=ids(choices.ignore), device=choices.device))

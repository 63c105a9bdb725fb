"""`engine verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from engine.cli import console
from engine.cli.choices import Choices, with_choices
from engine.cli.options import (
    Atol,
    Format,
    Model,
    OutputFormat,
    Rtol,
    Verbose,
)
from engine.rules.loading import read_rules


@with_choices
def verify(
    model: Model,
    choices: Choices,
    stock: Annotated[bool, typer.Option("--stock", help="Verify what ExecuTorch's own partitioner makes.")] = False,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Compare the converted program's values with eager. Nothing runs on Apple hardware."""
    with console.working(verbose) as step:
        rules = read_rules(choices.rules)
        lowering = choices.lowering(choices.load(model, step), rules, stock=stock)
        from engine.verification.tolerance import Tolerance

        step("lowering and comparing with eager")
        report = lowering.verify(Tolerance(choices.precision.value, atol, rtol))
    console.show(output_format, lambda: str(report), report.to_dict)
    if not report.passed:
        raise typer.Exit(console.CHECK_FAILED)

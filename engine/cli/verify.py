"""`engine verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, Step, flag_of, with_choices
from engine.cli.options import (
    Atol,
    Format,
    Model,
    OutputFormat,
    Rtol,
    Verbose,
)
from engine.errors import EngineError
from engine.rules.loading import read_rules
from engine.verification.result import Verification


@with_choices
def verify(
    model: Model,
    choices: LoweringOptions,
    stock: Annotated[bool, typer.Option("--stock", help="Verify what ExecuTorch's own partitioner makes.")] = False,
    lowered: Annotated[
        Path | None, typer.Option(metavar="FILE.pte", help="Verify this file, from any source, and lower nothing.")
    ] = None,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Compare the converted program's values with eager. Nothing runs on Apple hardware."""
    with console.working(verbose) as step:
        if lowered:
            report = _of_file(model, lowered, choices, stock, atol, rtol, step)
        else:
            rules = read_rules(choices.rules)
            lowering = choices.lowering(choices.load(model, step), rules, stock=stock)
            from engine.numerics.tolerance import Tolerance

            step("lowering and comparing with eager")
            report = lowering.verify(Tolerance(choices.precision.value, atol, rtol), choices.calls)
    console.show(output_format, lambda: str(report), report.to_dict)
    if not report.passed:
        raise typer.Exit(console.CHECK_FAILED)


def _of_file(
    model: str, lowered: Path, choices: LoweringOptions, stock: bool, atol: float | None, rtol: float | None, step: Step
) -> Verification:
    # --shapes also says which sizes are dynamic when a module is exported.
    unused = [flag_of(name) for name in choices.given() if name not in ("samples", "shapes")] + ["--stock"] * stock
    if unused:
        raise EngineError(f"{unused[0]} decides how to lower, and {lowered} is lowered already; leave it out")
    if not lowered.is_file():
        raise EngineError(f"{lowered}: {'is a folder' if lowered.is_dir() else 'no such file'}")
    programs = choices.load(model, step)
    from engine.verification.verifier import verify_shipped

    step(f"comparing {lowered} with eager")
    return verify_shipped(programs, lowered, atol, rtol, choices.calls)

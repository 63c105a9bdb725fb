"""`engine verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, flag_of, with_choices
from engine.cli.options import Atol, Format, Model, OutputFormat, Rtol, Verbose
from engine.driver.pipeline.user_code import require_model
from engine.errors import EngineError
from engine.language.rules.loader import read_rules

_NOT_OF_STOCK = ("weights", "max_size", "max_delegate_size")


@with_choices
def verify(
    model: Model,
    choices: LoweringOptions,
    stock: Annotated[bool, typer.Option("--stock", help="Verify what ExecuTorch's own partitioner makes.")] = False,
    lowered: Annotated[
        Path | None, typer.Option(metavar="FILE.pte", help="Verify this file, from any source, and lower nothing.")
    ] = None,
    original: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The float model that a compressed one came from.")
    ] = None,
    min_db: Annotated[float | None, typer.Option(help="Exit 1 if compression leaves a lower signal to noise.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(min=0, help="Exit 1 if compression gives a language model a higher KL divergence.")
    ] = None,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Compare the converted program's values with eager. Nothing runs on Apple hardware."""
    with console.working(verbose) as step:
        if lowered:
            _require_only_a_file(lowered, choices, stock)
        if stock and (ours := [name for name in _NOT_OF_STOCK if name in choices.given()]):
            raise EngineError(f"ExecuTorch's own partitioner has no {flag_of(ours[0])}; leave out that or --stock")
        if original:
            require_model(original)
        rules, programs = read_rules(choices.rules), choices.load(model, step)
        from engine.driver.pipeline.models import original_methods
        from engine.numerics.tolerance import Tolerance
        from engine.runtime.verification.compression.limits import LossOptions
        from engine.runtime.verification.verifier import verify_shipped

        loss = LossOptions(original_methods(original, programs) if original else None, min_db, max_kl)
        if lowered:
            step(f"comparing {lowered} with eager")
            report = verify_shipped(programs, lowered, atol, rtol, choices.calls, loss)
        else:
            lowering = choices.lowering(programs, rules, stock=stock)
            step("lowering and comparing with eager")
            report = lowering.verify(Tolerance(choices.precision.value, atol, rtol), choices.calls, loss)
    console.show(output_format, lambda: str(report), report.to_dict)
    if not report.passed:
        raise typer.Exit(console.CHECK_FAILED)


def _require_only_a_file(lowered: Path, choices: LoweringOptions, stock: bool) -> None:
    # --shapes also says which sizes are dynamic when a module is exported.
    unused = [flag_of(name) for name in choices.given() if name not in ("samples", "shapes")] + ["--stock"] * stock
    if unused:
        raise EngineError(f"{unused[0]} decides how to lower, and {lowered} is lowered already; leave it out")
    if not lowered.is_file():
        raise EngineError(f"{lowered}: {'is a folder' if lowered.is_dir() else 'no such file'}")

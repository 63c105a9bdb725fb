"""`engine lower`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, with_choices
from engine.cli.options import Atol, Format, Model, OutputFormat, PlanFile, Rtol, Unfolded, Verbose
from engine.language.rules.loader import read_rules
from engine.output_files import write_whole
from engine.reports.saved_plan import one_or_several
from engine.terminal import plain


@with_choices
def lower(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    choices: LoweringOptions,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare with eager first, and write only if it passes.")
    ] = False,
    checks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save calls and eager's results, for `engine run --checks`.")
    ] = None,
    bundled: Annotated[
        Path | None, typer.Option(metavar="FILE.bpte", help="Also write ExecuTorch's bundled program, for a phone.")
    ] = None,
    atol: Atol = None,
    rtol: Rtol = None,
    plan_file: PlanFile = None,
    output_format: Format = OutputFormat.text,
    unfolded: Unfolded = False,
    verbose: Verbose = False,
) -> None:
    """Lower a model to a .pte file."""
    with console.working(verbose) as step:
        console.check_all_writable([output, plan_file, checks, bundled], model)
        rules = read_rules(choices.rules)
        programs = choices.load(model, step)
        lowering = choices.lowering(programs, rules, explains=bool(plan_file))
        from engine.numerics.tolerance import Tolerance
        from engine.runtime.checks.bundled_program import require_bundlable
        from engine.runtime.checks.writer import save_check_files

        if bundled:
            require_bundlable(programs)
        step("lowering and comparing with eager" if verify else "lowering")
        report = lowering.verify(Tolerance(choices.precision.value, atol, rtol), choices.calls) if verify else None
        if written := report is None or report.passed:
            if checks or bundled:
                step("recording the checks")
                save_check_files(programs, lowering.pte.buffer, checks, bundled, choices.calls, atol, rtol)
            write_whole(output, lowering.pte.write_to_file)
        step("predicting what goes to the Neural Engine")
        saved = lowering.answers(model, choices.given())
        if plan_file:
            console.write_text(plan_file, saved.to_json())
    lines = [method.describe(brief=True, unfolded=unfolded or verbose) for method in saved.methods]
    lines += [] if report is None else [str(report)]
    lines += [plain(f"wrote {output} ({output.stat().st_size:,} bytes)")] if written else []
    paths = {"output": output, "checks": checks, "bundled": bundled}
    lines += [plain(f"wrote {path}") for path in (written and checks, written and bundled, plan_file) if path]
    extra: dict[str, Any] = {key: str(path) if path and written else None for key, path in paths.items()}
    extra["verification"] = None if report is None else report.to_dict()
    console.show(
        output_format, lambda: "\n".join(lines), lambda: one_or_several([m.to_dict() for m in saved.methods]) | extra
    )
    console.finish([] if written else [f"verification did not pass, so {output} was not written"])

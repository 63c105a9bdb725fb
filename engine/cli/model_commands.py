"""The commands that take a model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.cli import console, rule_commands
from engine.cli.options import (
    MODEL_HELP,
    Atol,
    ComputePrecision,
    FailOn,
    Fix,
    FixRule,
    Format,
    Ignore,
    Model,
    OutputFormat,
    Precision,
    Rtol,
    Rules,
    Trial,
    Verbose,
    ids,
    partitioner_options,
)
from engine.errors import EngineError
from engine.reporting import text
from engine.rules.loading import read_rules, split_by_target

_FP16, _TEXT = ComputePrecision.fp16, OutputFormat.text


def _load(model: str, step: Callable[[str], None]) -> Any:
    step(f"loading {model}")
    from engine.lowering.models import load_model

    return load_model(model)


def lower(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    rules: Rules = None,
    precision: Precision = _FP16,
    fix: Fix = False,
    fix_rule: FixRule = None,
    ignore: Ignore = None,
    trial: Trial = True,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare with eager first, and write only if it passes.")
    ] = False,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Lower a model to a .pte file."""
    with console.working(verbose) as step:
        console.check_writable(output, model)
        loaded, program = read_rules(rules), _load(model, step)
        from engine.lowering.pipeline import lower_program, to_executorch
        from engine.reference.tolerance import Tolerance
        from engine.reference.verifying import verify_lowered

        step("lowering")
        edge, partitioner = lower_program(
            program, **partitioner_options(loaded, precision.value, fix, fix_rule, ignore, trial)
        )
        report = None
        if verify:
            step("comparing with eager")
            report = verify_lowered(program, edge.exported_program(), Tolerance(precision.value, atol, rtol))
        if report is None or report.passed:
            step(f"writing {output}")
            console.write_whole(output, to_executorch(edge).write_to_file)
    written = report is None or report.passed
    lines = [text.describe_plan(partitioner.plan, brief=True), *([] if report is None else [str(report)])]
    lines += [text.plain(f"wrote {output} ({output.stat().st_size:,} bytes)")] if written else []
    extra = {"output": str(output) if written else None, "verification": None if report is None else report.to_dict()}
    console.show(output_format, lambda: "\n".join(lines), lambda: partitioner.plan.to_dict() | extra)
    console.finish([] if written else [f"verification did not pass, so {output} was not written"])


def check(
    model: Model,
    rules: Annotated[
        list[str] | None,
        typer.Option("--rules", metavar="PACK_OR_FILE", help="As elsewhere; several packs are shown side by side."),
    ] = None,
    precision: Precision = _FP16,
    fix: Fix = False,
    fix_rule: FixRule = None,
    ignore: Ignore = None,
    trial: Trial = True,
    fail_on: FailOn = None,
    max_delegates: Annotated[int | None, typer.Option(min=0, help="Exit 1 if there are more delegates.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier --format json. Exit 1 if anything got worse.")
    ] = None,
    draft_rules: Annotated[
        Path | None, typer.Option(help="Write a rule for each failure of the trial conversion.")
    ] = None,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Show what would run where, and why, without writing a model."""
    from engine.authoring.drafting import drafted_rules, rule_file_text
    from engine.planning.baseline import compare_plans, read_plan
    from engine.planning.gates import failed_gates

    with console.working(verbose) as step:
        variants, before = split_by_target(rules or []), baseline and read_plan(baseline)
        if before and len(variants) > 1:
            raise EngineError("--baseline compares one plan, so it takes one pack")
        if draft_rules:
            console.check_writable(draft_rules, model)
            if draft_rules.is_file() and draft_rules.stat().st_size:
                raise EngineError(f"{draft_rules} exists, and drafts would replace what it holds")
        program, plans = _load(model, step), {}
        from engine.lowering.pipeline import plan_program

        for name, loaded in variants.items():
            step(f"planning {name}")
            plans[name], _ = plan_program(
                program, **partitioner_options(loaded, precision.value, fix, fix_rule, ignore, trial)
            )
        drafts = drafted_rules(plans.values())
        if draft_rules and drafts:
            console.write_whole(draft_rules, lambda file: file.write(rule_file_text(drafts).encode()))
    plan, alone = next(iter(plans.values())), len(plans) == 1
    lines = [text.describe_plan(plan) if alone else text.compare_targets(plans)]
    data = plan.to_dict() if alone else {"format": 1, "plans": [each.to_dict() for each in plans.values()]}
    problems = [problem for each in plans.values() for problem in failed_gates(each, fail_on or [], max_delegates)]
    if before:
        changes = compare_plans(before, plan)
        listed = [f"{kind}: {change}" for kind, found in vars(changes).items() for change in found]
        lines.append(text.plain("\n".join(listed) or f"no change from {baseline}"))
        data["baseline"] = vars(changes)
        problems += [f"worse than {baseline}"] * bool(changes.worse)
    if draft_rules:
        lines.append(
            text.plain(f"wrote {text.counted(len(drafts), 'draft')} to {draft_rules}")
            if drafts
            else "no trial failed, so there is nothing to draft"
        )
    console.show(output_format, lambda: "\n\n".join(lines), lambda: data)
    console.finish(problems)


def explain(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node's name, an op, a module path or file.py:line.")],
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)] = None,
    rules: Rules = None,
    precision: Precision = _FP16,
    fix: Fix = False,
    fix_rule: FixRule = None,
    ignore: Ignore = None,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Say why a node lands where it does. Without --model, list an op's rules."""
    if model is None:
        rule_commands.explain_op(node, rules, precision.value, ids(ignore), output_format, verbose)
        return
    with console.working(verbose) as step:
        loaded, program = read_rules(rules), _load(model, step)
        from engine.reference.inspecting import explain_nodes
        from engine.reporting.explanation import describe_node

        step("planning")
        found = explain_nodes(program, node, partitioner_options(loaded, precision.value, fix, fix_rule, ignore))
    console.show(
        output_format, lambda: "\n\n".join(map(describe_node, found)), lambda: {"nodes": [e.to_dict() for e in found]}
    )


def verify(
    model: Model,
    stock: Annotated[bool, typer.Option("--stock", help="Verify what ExecuTorch's own partitioner makes.")] = False,
    rules: Rules = None,
    precision: Precision = _FP16,
    fix: Fix = False,
    fix_rule: FixRule = None,
    ignore: Ignore = None,
    trial: Trial = True,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Compare the converted program's values with eager. Nothing runs on Apple hardware."""
    with console.working(verbose) as step:
        loaded, program = read_rules(rules), _load(model, step)
        from engine import api

        step("lowering and comparing with eager")
        options = partitioner_options(loaded, precision.value, fix, fix_rule, ignore, trial)
        report = api.verify(program, stock=stock, atol=atol, rtol=rtol, **options)
    console.show(output_format, lambda: str(report), report.to_dict)
    if not report.passed:
        raise typer.Exit(console.CHECK_FAILED)


def ane(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or a finished .pte or .mlpackage.")],
    rules: Rules = None,
    precision: Precision = _FP16,
    fix: Fix = False,
    fix_rule: FixRule = None,
    ignore: Ignore = None,
    fail_on: FailOn = None,
    every_op: Annotated[bool, typer.Option("--all", help="List every MIL op.")] = False,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Predict which ops are eligible for the Neural Engine."""
    with console.working(verbose) as step:
        loaded, finished = read_rules(rules), Path(model).suffix in (".pte", ".mlpackage")
        program = None if finished else _load(model, step)
        from engine.lowering.settings import Settings
        from engine.reference.inspecting import plan_with_eligibility
        from engine.reference.neural_engine import judge_saved
        from engine.reference.packages import read_file
        from engine.reporting.eligibility import describe_eligibility

        step("reading the converted program")
        if not finished:
            _, result = plan_with_eligibility(
                program, partitioner_options(loaded, precision.value, fix, fix_rule, ignore)
            )
        elif fix or fix_rule:
            raise EngineError(f"{model} is already converted; use --fix when lowering it")
        else:
            result = judge_saved(read_file(Path(model)), Settings(loaded, ignore=ids(ignore)))
    console.show(output_format, lambda: describe_eligibility(result, every_op), result.to_dict)
    found = {(f.verdict, f.rule) for op in result.ops for f in op.findings if f.verdict in (fail_on or ())}
    console.finish([f"{verdict} by {rule}" for verdict, rule in sorted(found)])


def report(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    rules: Rules = None,
    precision: Precision = _FP16,
    fix: Fix = False,
    fix_rule: FixRule = None,
    ignore: Ignore = None,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Write the plan as one page that works offline."""
    with console.working(verbose) as step:
        console.check_writable(output, model)
        loaded, program = read_rules(rules), _load(model, step)
        from engine.reference.inspecting import explain_everything
        from engine.reporting.page import render_page

        step("lowering")
        plan, eligibility, explanations = explain_everything(
            program, partitioner_options(loaded, precision.value, fix, fix_rule, ignore)
        )
        page = render_page(model, plan, explanations, eligibility)
        console.write_whole(output, lambda file: file.write(page.encode()))
    console.show(
        output_format,
        lambda: text.plain(f"{text.headline(plan)}\nwrote {output}"),
        lambda: plan.to_dict() | {"output": str(output)},
    )


COMMANDS: tuple[Callable[..., None], ...] = (lower, check, explain, verify, ane, report)

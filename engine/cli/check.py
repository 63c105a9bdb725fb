"""`engine check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, Step, is_saved_plan, with_choices
from engine.cli.options import Allow, FailOn, Format, ModelOrPlan, OutputFormat, PlanFile, Unfolded, Verbose
from engine.errors import EngineError
from engine.graph.planning.baseline import compare_plans
from engine.graph.planning.draft_file import drafted_rules, rule_file_text
from engine.graph.planning.gates import failed_gates
from engine.graph.planning.plan_text import compare_targets
from engine.language.rules.loader import split_by_target
from engine.reports.neural_engine.outlook import MAY_USE_GPU
from engine.reports.saved_plan import SavedPlan, one_or_several, read_saved_plan
from engine.terminal import counted, plain, share


@with_choices
def check(
    model: ModelOrPlan,
    choices: LoweringOptions,
    fail_on: FailOn = None,
    allow: Allow = None,
    max_delegates: Annotated[int | None, typer.Option(min=0, help="Exit 1 if there are more delegates.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier --plan or --format json. Exit 1 if anything got worse.")
    ] = None,
    draft_rules: Annotated[
        Path | None,
        typer.Option(help="Write a rule for each failed trial conversion, and for each measured float16 repair."),
    ] = None,
    plan_file: PlanFile = None,
    output_format: Format = OutputFormat.text,
    unfolded: Unfolded = False,
    verbose: Verbose = False,
) -> None:
    """Show what would run where, and why, without writing a model. Several packs are shown side by side."""
    with console.working(verbose) as step:
        allowed = choices.allowed(model, allow, fail_on)
        before = read_saved_plan(baseline).plans if baseline else None
        console.check_all_writable([draft_rules, plan_file], model)
        if draft_rules:
            console.check_unwritten(draft_rules, model)
        by_pack = _answers(
            model, choices, step, bool(plan_file), "--baseline" if before else "--plan" * bool(plan_file)
        )
        methods = [method for saved in by_pack.values() for method in saved.methods]
        plans = [method.plan for method in methods]
        drafts = drafted_rules(plans)
        if draft_rules and drafts:
            console.write_text(draft_rules, rule_file_text(drafts))
        if plan_file:
            console.write_text(plan_file, by_pack[""].to_json())

    unfolded = unfolded or verbose
    lines = (
        [m.describe(unfolded=unfolded) for m in methods] if len(by_pack) == 1 else [_side_by_side(by_pack, unfolded)]
    )
    extra: dict[str, Any] = {}
    problems = [f"the model does not lower: {saved.failure}" for saved in by_pack.values() if saved.failure]
    problems += [problem for plan in plans for problem in failed_gates(plan, fail_on or [], allowed, max_delegates)]
    if before:
        changes = compare_plans(before, plans)
        listed = [f"{kind}: {change}" for kind, found in vars(changes).items() for change in found]
        lines.append(plain("\n".join(listed) or f"no change from {baseline}"))
        extra["baseline"] = vars(changes)
        problems += [f"worse than {baseline}"] * bool(changes.worse)
    if draft_rules:
        wrote = plain(f"wrote {counted(len(drafts), 'draft')} to {draft_rules}")
        lines.append(wrote if drafts else "nothing was found that the rules lack, so there is nothing to draft")
    lines += [plain(f"wrote {plan_file}")] if plan_file else []
    console.show(
        output_format, lambda: "\n\n".join(lines), lambda: one_or_several([m.to_dict() for m in methods]) | extra
    )
    console.finish(problems)


def _answers(model: str, choices: LoweringOptions, step: Step, saves: bool, needs_one: str) -> dict[str, SavedPlan]:
    """Returns the results for each pack. It runs the whole lowering, so that `check` fails where `lower` would."""
    if is_saved_plan(model):
        return {"": choices.saved(model)}
    variants = split_by_target(choices.rules or [])
    if needs_one and len(variants) > 1:
        raise EngineError(f"{needs_one} is for one plan, so it takes one pack")
    programs, found = choices.load(model, step), {}
    for name, rules in variants.items():
        step(f"lowering {name}")
        found[name] = choices.lowering(programs, rules, saves).answers(model, choices.given())
    return found


def _side_by_side(by_pack: dict[str, SavedPlan], unfolded: bool) -> str:
    several = any(len(saved.plans) > 1 for saved in by_pack.values())
    methods = {name + f" {m.plan.method}" * several: m for name, saved in by_pack.items() for m in saved.methods}
    shares = [share(method.outlook.estimated_share, 1) if method.outlook else "-" for method in methods.values()]
    plans = {name: method.plan for name, method in methods.items()}
    lines = [compare_targets(plans, unfolded, [["predicted on the Neural Engine", *shares]])]
    outlooks = {name: method.outlook for name, method in methods.items() if method.outlook}
    lines += [plain(f"{name}: {line}") for name, each in outlooks.items() if each.change for line in each.advice()]
    return "\n".join(lines + [MAY_USE_GPU] * any(each.may_use_gpu for each in outlooks.values()))

"""The commands that list, read, test and document rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions
from engine.cli.options import Format, OutputFormat, Rules, Verbose, ids
from engine.errors import EngineError
from engine.language.rules.loader import read_rules, with_bundled
from engine.language.rules.rule_text import describe_rule, list_rules, rule_to_dict
from engine.language.rules.ruleset import RuleSet, check_ids
from engine.language.rules.versions import in_range
from engine.terminal import counted, first_few, plain

_TEXT = OutputFormat.text
# The bundled packs hold the same rules, so any of them serves where no target is given.
_DEFAULT_TARGET = 18
_LISTED_RULES = 5


def _with_pack(given: RuleSet) -> RuleSet:
    return with_bundled(given, given.target or _DEFAULT_TARGET)


def rules(sources: Rules = None, output_format: Format = _TEXT) -> None:
    """List the rules: all of them, or those for a pack's target."""
    with console.working():
        given = read_rules(sources)
        found = [r for r in _with_pack(given) if not given.target or in_range(str(given.target), r.spec.applies.ios)]
    console.show(output_format, lambda: list_rules(found), lambda: [rule_to_dict(rule) for rule in found])


def rule(
    rule_id: Annotated[str, typer.Argument(metavar="ID")], sources: Rules = None, output_format: Format = _TEXT
) -> None:
    """Show one rule."""
    with console.working():
        found = _with_pack(read_rules(sources))[rule_id]
    console.show(output_format, lambda: describe_rule(found), lambda: rule_to_dict(found))


def explain_op(op: str, choices: LoweringOptions, unfolded: bool, output_format: str, verbose: bool) -> None:
    with console.working(verbose) as step:
        choices.validate()
        given, device = _with_pack(read_rules(choices.rules)), choices.device
        if op in given:
            raise EngineError(f"{op} is a rule: `engine rule {op}` shows it, and with --model this says where it fires")
        step("reading the op's schema")
        from engine.authoring.op_rules import rules_of_op

        found = rules_of_op(op, given, choices.precision.value, ids(choices.ignore), device)
    console.show(output_format, lambda: found.describe(unfolded), found.to_dict)


def test(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Rule files. Default: the bundled rules.")
    ] = None,
    audit: Annotated[
        bool, typer.Option("--audit", help="Also lower each firing example with its rule off, to find stale rules.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option("--rule", metavar="ID", help="Test only this rule. May be repeated.")
    ] = None,
    long: Annotated[
        bool, typer.Option("--long", help="Try many more generated programs, and PyTorch's own samples of each op.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Which generated programs are tried.")] = 0,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Validate rule files, run their examples, and try each repair on generated programs."""
    with console.working(verbose) as step:
        loaded = [read_rules(file) for file in files or [f"ios{_DEFAULT_TARGET}"]]
        check_ids("--rule", only or [], [rule.id for rules in loaded for rule in rules.own_or_all])
        step("loading torch")
        from engine.backend.coreml.early_errors import check_early

        for each in loaded:
            check_early(each, each.own_or_all)
        from engine.authoring.tester import Generation, run_rule_sets

        outcomes = run_rule_sets(loaded, only or [], audit, step, Generation(seed, long))
    counts = Counter(outcome.status for outcome in outcomes)
    lines = [
        f"{o.status}: {o.rule} ({o.place}): {o.detail}" + f"\n  {o.example}" * bool(o.example)
        for o in outcomes
        if o.detail and o.status != "skipped"
    ]
    lines.append(f"{counts['passed']} passed, {counts['failed']} failed")
    lines += _describe_audit(outcomes) if audit else []
    console.show(output_format, lambda: plain("\n".join(lines)), lambda: [vars(outcome) for outcome in outcomes])
    if counts["failed"] or counts["stale"]:
        raise typer.Exit(console.CHECK_FAILED)


def _describe_audit(outcomes: list[Any]) -> list[str]:
    skipped = {(o.rule, o.detail) for o in outcomes if o.status == "skipped"}
    audited = {o.rule for o in outcomes if o.audit} - {rule for rule, _ in skipped}
    stale = f": {sum(o.status == 'stale' for o in outcomes)} stale" * bool(audited)
    lines = [f"audited {len(audited)} of {counted(len(audited) + len(skipped), 'rule')}{stale}"]
    for why in sorted({why for _, why in skipped}):
        names = sorted(rule for rule, own in skipped if own == why)
        lines.append(f"  {len(names)} skipped, since {why}: {first_few(names, _LISTED_RULES)}")
    return lines


def docs(
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and exit 1 if a file is out of date.")] = False,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder that holds docs/ and schema/.")] = Path(),
    sources: Rules = None,
    output_format: Format = _TEXT,
    verbose: Verbose = False,
) -> None:
    """Write the reference pages and the schemas from the rules."""
    with console.working(verbose) as step:
        loaded = _with_pack(read_rules(sources))
        LoweringOptions(sources).validate()
        step("reading the ops")
        from engine.authoring.docgen.writer import update_files

        statuses = update_files(loaded, output, write=not check)
    console.show(
        output_format,
        lambda: plain("\n".join(f"{name}: {status}" for name, status in statuses.items())),
        lambda: statuses,
    )
    console.finish(
        [f"{name} is out of date; run `engine docs`" for name, status in statuses.items() if status == "out of date"]
    )


COMMANDS: tuple[Callable[..., None], ...] = (rules, rule, test, docs)

"""The options that commands share."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

import typer


class OutputFormat(StrEnum):
    text = "text"
    json = "json"


class ComputePrecision(StrEnum):
    fp16 = "fp16"
    fp32 = "fp32"


class FailingVerdict(StrEnum):
    cpu = "cpu"
    decompose = "decompose"
    repair = "repair"
    warn = "warn"
    not_ane = "not_ane"


MODEL_HELP = (
    "A .pt2 file, or file.py:function returning an ExportedProgram or (module, example_inputs). Its code is run."
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rules", metavar="PACK_OR_FILE", help="A pack such as ios18, or a rule file. May be repeated."),
]
Precision = Annotated[ComputePrecision, typer.Option(help="What Core ML computes in.")]
Fix = Annotated[bool, typer.Option("--fix", help="Turn on every optional conversion.")]
FixRule = Annotated[list[str] | None, typer.Option(metavar="ID", help="Turn on one rule's optional conversion.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="ID", help="Turn a rule off. May be repeated.")]
Trial = Annotated[bool, typer.Option(help="Try each conversion before relying on it.")]
Format = Annotated[OutputFormat, typer.Option("--format", help="How to print the result.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the libraries' own output.")]
FailOn = Annotated[
    list[FailingVerdict] | None, typer.Option(help="Exit 1 if a finding has this verdict. May be repeated.")
]
Atol = Annotated[float | None, typer.Option(min=0, help="Allowed absolute error.")]
Rtol = Annotated[float | None, typer.Option(min=0, help="Allowed error relative to eager's value.")]


def ids(given: list[str] | None) -> list[str]:
    return [name.strip() for text in given or () for name in text.split(",")]


def partitioner_options(
    rules: Any, precision: str, fix: bool, fix_rule: list[str] | None, ignore: list[str] | None, trial: bool = True
) -> dict[str, Any]:
    from engine.lowering.specs import specs_for

    return {
        "rules": rules,
        "compile_specs": specs_for(precision),
        "fix": fix or ids(fix_rule),
        "ignore": ids(ignore),
        "trial": trial,
    }

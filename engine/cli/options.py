"""The options that commands share."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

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
    float32 = "float32"
    warn = "warn"
    not_ane = "not_ane"


class Units(StrEnum):
    all = "all"
    cpu_and_ne = "cpu_and_ne"
    cpu_and_gpu = "cpu_and_gpu"
    cpu_only = "cpu_only"


class Backend(StrEnum):
    xnnpack = "xnnpack"


MODEL_HELP = (
    "A .pt2 file, or file.py:function or package.module:function returning an ExportedProgram, "
    "(module, example_inputs), (module, args, kwargs) or a dict of methods. Its code is run."
)
MODEL_OR_PLAN_HELP = f"{MODEL_HELP} Or a .json that --plan saved."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
ModelOrPlan = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_OR_PLAN_HELP)]
PlanFile = Annotated[
    Path | None,
    typer.Option("--plan", metavar="FILE.json", help="Save the plan, for explain, check, ane and report to read."),
]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rules", metavar="PACK_OR_FILE", help="A pack such as ios18, or a rule file. May be repeated."),
]
Precision = Annotated[ComputePrecision, typer.Option(help="What Core ML computes in.")]
Fix = Annotated[bool, typer.Option("--fix", help="Turn on every optional conversion, for speed or placement.")]
FixRule = Annotated[list[str] | None, typer.Option(metavar="ID", help="Turn on one rule's optional conversion.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="ID", help="Turn a rule off. May be repeated.")]
Trial = Annotated[bool, typer.Option(help="Try each conversion before relying on it.")]
ComputeUnits = Annotated[Units, typer.Option(help="Where Core ML may run the model.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT=1x16,1x64", help="The only shapes that a dynamic input will have. May be repeated."),
]
Fallback = Annotated[Backend | None, typer.Option(help="A second backend, for the ops that Core ML does not take.")]
Samples = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:FUNCTION", help="Returns the calls to measure and verify the model on, in order."),
]
Chip = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Whose Neural Engine: M4, A17 Pro, iPhone 15 Pro. Default: the oldest chips."),
]
Os = Annotated[str | None, typer.Option(metavar="VERSION", help="The device's OS: 18.1, macOS 15. Default: any.")]
Weights = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="How to store large weights: int8, int4, palette4, palette6.")
]
MaxSize = Annotated[
    str | None, typer.Option(metavar="80MB", help="Compress the weights into the best file that is no larger.")
]
MaxDelegateSize = Annotated[
    str | None,
    typer.Option(metavar="1GB", help="Cut a delegate with more weights than this. By default, the device's limit."),
]
Unfolded = Annotated[bool, typer.Option("--all", help="List each routine repair, and not only their names.")]
Format = Annotated[OutputFormat, typer.Option("--format", help="How to print the result.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the libraries' own output.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the checkpoint.")
]
FailOn = Annotated[
    list[FailingVerdict] | None, typer.Option(help="Exit 1 if a finding has this verdict. May be repeated.")
]
Allow = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="Let this rule's findings pass --fail-on. May be repeated.")
]
Atol = Annotated[float | None, typer.Option(min=0, help="Allowed absolute error.")]
Rtol = Annotated[float | None, typer.Option(min=0, help="Allowed error relative to eager's value.")]


def ids(given: list[str] | None) -> list[str]:
    return [name.strip() for text in given or () for name in text.split(",")]

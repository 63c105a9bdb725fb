"""Lowers operator samples, op chains aimed at MIL's passes, or random programs, and verifies each against eager.

    python -m tools.sweep samples --seed 3 --target 15 --constants --no-trial
    python -m tools.sweep samples --dynamic
    python -m tools.sweep samples --stock
    python -m tools.sweep chains --per-op 20
    python -m tools.sweep programs --seed 1000 --count 300

Run it on a new coremltools release, together with `engine test --audit`. A sample counts only if ExecuTorch lowers
it without Core ML and has its kernels.
"""

from __future__ import annotations

import argparse
import operator
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower

from engine import RulesPartitioner
from engine.authoring.examples.builder import ExampleModel
from engine.authoring.export_cache import many_small_programs
from engine.authoring.fuzz.operator_samples import OperatorSample
from engine.authoring.fuzz.programs import Setting, example_text
from engine.backend.coreml import specs
from engine.backend.coreml.packages import coreml_delegates
from engine.backend.executorch.refusals import require_kernels
from engine.driver.pipeline.lowering import stock_partitioner
from engine.errors import first_line
from engine.numerics.notation import Input
from engine.numerics.tolerance import Tolerance
from engine.process_settings import silence
from engine.runtime.verification.verifier import verify_lowered
from tools.programs import as_model, chain_for, random_program
from tools.samples import samples
from tools.step_templates import CHAINS

FAULTS = ("crash", "wrong", "rule failed")


def models(args: argparse.Namespace) -> Iterator[tuple[str, ExampleModel]]:
    """Each with its description."""
    if args.kind == "samples":
        for sample in samples(args.seed, args.per_op, args.ops):
            yield str(sample), sample_model(sample, args.constants)
        return
    setting, rng = Setting(args.target, args.precision), random.Random(args.seed)
    if args.kind == "programs":
        drawn = ((f"seed {seed}", random_program(seed, setting)) for seed in range(args.seed, args.seed + args.count))
    else:
        passes = [name for name in CHAINS if any(word in name for word in args.ops.split(","))] * args.per_op
        drawn = ((name, chain_for(name, rng, setting)) for name in passes)
    for label, program in drawn:
        yield f"{label} {example_text(program.as_example())}", as_model(program)


def sample_model(sample: OperatorSample, constants: bool) -> ExampleModel:
    """With `constants`, every tensor but the first is a weight."""
    tensors = (tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in sample.tensors)
    inputs = {f"x{n}": Input(tensor, "const" if constants and n else "input", {}) for n, tensor in enumerate(tensors)}
    return ExampleModel(lambda values: sample(*(values[name] for name in inputs)), inputs)


def export(model: ExampleModel, dynamic: bool) -> Any:
    if not dynamic:
        return model.export()
    inputs, shapes = model.example_inputs(), torch.export.ShapesCollection()
    for tensor in inputs:
        shapes[tensor] = {dim: torch.export.Dim.AUTO(max=4 * size) for dim, size in enumerate(tensor.shape) if size > 1}
    return torch.export.export(model, inputs, dynamic_shapes=shapes)


def runs_on_cpu(program: Any, tolerance: Tolerance) -> bool:
    try:
        edge = to_edge_transform_and_lower(program)
        require_kernels(edge.exported_program(), [])
        return verify_lowered(program, edge.exported_program(), tolerance, thorough=False).passed and bool(
            edge.to_executorch()
        )
    except Exception:
        return False


def placement(program: Any) -> str:
    """How much of a lowered program is in Core ML."""
    targets = {fx.target for fx in program.graph.nodes if fx.op == "call_function"} - {operator.getitem}
    if not list(coreml_delegates(program)):
        return "none"
    return "all" if len(targets) == 1 else "part"


def outcome_of(model: ExampleModel, args: argparse.Namespace) -> tuple[str, str]:
    inputs = model.example_inputs()
    tolerance = Tolerance("fp16" if any(tensor.dtype == torch.float16 for tensor in inputs) else args.precision)
    try:
        program = export(model, args.dynamic)
    except Exception:
        return "unfair", ""
    if not runs_on_cpu(program, tolerance):
        return "unfair", ""
    ours = RulesPartitioner(
        f"ios{args.target}", compile_specs=specs.specs_for(args.precision), trial=args.trial, fix=args.fix
    )
    try:
        edge = to_edge_transform_and_lower(program, partitioner=[stock_partitioner(ours) if args.stock else ours])
        share = placement(edge.exported_program())
        report = verify_lowered(program, edge.exported_program(), tolerance, thorough=False)
        if report.status == "failed":
            report = verify_lowered(program, edge.exported_program(), tolerance)
        edge.to_executorch()
    except Exception as error:
        return "crash", first_line(error, 200)
    findings = [] if args.stock else [finding for node in ours.plan.nodes for finding in node.findings]
    if report.status == "failed":
        culprit = report.culprit
        if culprit and culprit.cause.startswith("float16"):
            return "float16", ""
        detail = f"{culprit.cause} at {culprit.op}: {culprit.detail}" if culprit else report.faults[0]
        return "wrong", detail
    if broken := [f"{f.rule}: {f.reason}" for f in findings if f.kind == "rule_failed"]:
        return "rule failed", broken[0]
    if caught := [f"{f.draft['id']}: {f.reason}" for f in findings if f.draft]:
        return "caught by validation", caught[0]
    return f"right, {share} in Core ML" if report.passed else "not checked", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["samples", "chains", "programs"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="how many random programs, from the seed on")
    parser.add_argument("--per-op", type=int, default=1, help="samples for each op, or chains for each pass")
    parser.add_argument(
        "--ops", default="", help="only ops or passes whose name holds one of these comma-separated words"
    )
    parser.add_argument("--target", type=int, default=18)
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp32")
    parser.add_argument("--constants", action="store_true", help="every tensor but the first is a weight")
    parser.add_argument("--dynamic", action="store_true", help="every size that can be is dynamic")
    parser.add_argument("--trial", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--fix", action="store_true")
    parser.add_argument("--stock", action="store_true", help="ExecuTorch's own partitioner, in place of the rules")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Progress bars, and the graphs that export prints when it fails.
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + args.seconds
    with silence(), many_small_programs():
        for description, model in models(args):
            outcome, detail = outcome_of(model, args)
            outcomes[outcome] += 1
            if detail:
                print(outcome, description, detail, sep="\t", flush=True)
            if time.monotonic() > deadline:
                break
    print(dict(sorted(outcomes.items())))
    return int(any(outcomes[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())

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
from engine.authoring.export_cache import many_small_programs
from engine.backend.coreml import specs
from engine.backend.coreml.packages import coreml_delegates
from engine.backend.executorch.refusals import require_kernels
from engine.driver.pipeline.lowering import stock_partitioner
from engine.errors import first_line
from engine.numerics.tolerance import Tolerance
from engine.process_settings import silence
from engine.runtime.verification.verifier import verify_lowered
from tools.chains import PATTERNS, Chain
from tools.random_programs import Program, generate
from tools.samples import Sample, samples

Model = tuple[str, torch.nn.Module, tuple[torch.Tensor, ...]]
FAULTS = ("crash", "wrong", "rule failed")


class SampleModule(torch.nn.Module):
    def __init__(self, sample: Sample, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.sample = sample.__call__
        for position, weight in enumerate(weights):
            self.register_buffer(f"w{position}", weight)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.sample(*inputs, *self.buffers())


def models(args: argparse.Namespace) -> Iterator[Model]:
    if args.kind == "programs":
        for seed in range(args.seed, args.seed + args.count):
            program = generate(seed)
            yield f"seed {seed}\n{program}", program, (program.example(),)
        return
    if args.kind == "chains":
        rng = random.Random(args.seed)
        torch.manual_seed(args.seed)
        for name in [name for name in PATTERNS if any(word in name for word in args.ops.split(","))] * args.per_op:
            try:
                chain = Chain(name, rng)
            except (RuntimeError, AttributeError, IndexError, ValueError):
                continue  # The random steps do not fit together.
            yield " ".join(chain.description), chain, (chain.example,)
        return
    for sample in samples(args.seed, args.per_op, args.ops):
        tensors = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in sample.tensors]
        split = 1 if args.constants else len(tensors)
        yield str(sample), SampleModule(sample, tensors[split:]), tuple(tensors[:split])


def export(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], dynamic: bool) -> Any:
    if isinstance(module, Program):
        return module.export()
    shapes = torch.export.ShapesCollection()
    for tensor in inputs if dynamic else ():
        shapes[tensor] = {dim: torch.export.Dim.AUTO(max=4 * size) for dim, size in enumerate(tensor.shape) if size > 1}
    return torch.export.export(module, inputs, dynamic_shapes=shapes if dynamic else None)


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


def check_model(model: Model, args: argparse.Namespace) -> tuple[str, str]:
    _, module, inputs = model
    tolerance = Tolerance("fp16" if any(tensor.dtype == torch.float16 for tensor in inputs) else args.precision)
    try:
        program = export(module, inputs, args.dynamic)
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
        for model in models(args):
            outcome, detail = check_model(model, args)
            outcomes[outcome] += 1
            if detail:
                print(outcome, model[0], detail, sep="\t", flush=True)
            if time.monotonic() > deadline:
                break
    print(dict(sorted(outcomes.items())))
    return int(any(outcomes[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())

"""Lowers published checkpoints with their real weights, at float16 for iOS 18, beside the stock partitioner.

    python -m tools.checkpoints [NAME ...] [--columns rules]

Prints a Markdown table. The dB are those of the worst call against float32 eager, in the reference interpreter. Each
model is lowered on one plain example, and called on the varied inputs of tools/varied_inputs.py.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
import math
import os
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower

from engine import RulesPartitioner
from engine.coreml import internals
from engine.numerics.thresholds import MIN_SNR_DB
from engine.planning.records import MEASURED
from engine.process import silence
from engine.runtime.edge import EdgeRunner
from tools.measuring import measure
from tools.published import CHECKPOINTS, Loaded


def decibels(got: torch.Tensor, want: torch.Tensor) -> float:
    """Returns the signal-to-noise ratio without each row's mean.

    Logits share a large offset, which would inflate it.
    """
    signal, noise = (want - want.mean(-1, keepdim=True)).double().norm(), (got.double() - want).norm()
    return float(20 * (signal / noise).log10().nan_to_num(-math.inf, math.inf, -math.inf))


def float16_share(runner: EdgeRunner) -> float:
    """Returns the float16 share of the multiply-adds in Core ML's linear, matmul and conv ops."""
    total = narrow = 0
    for delegate in runner.delegates["forward"].values():
        for op in delegate.saved.function.operations:
            if op.op_type in ("linear", "matmul", "conv"):
                summed = op.x.shape[-2 if op.op_type == "matmul" and op.transpose_x.val else -1]
                work = math.prod(op.outputs[0].shape) * (
                    math.prod(op.weight.shape[1:]) if op.op_type == "conv" else summed
                )
                total += work
                narrow += work * op.outputs[0].is_tensor_or_scalar_of("fp16")
    return narrow / max(total, 1)


def cell(loaded: Loaded, partitioner: Any) -> str:
    try:
        with silence(), contextlib.redirect_stderr(io.StringIO()):
            edge = to_edge_transform_and_lower(loaded.program, partitioner=[partitioner])
            runner = EdgeRunner({"forward": copy.deepcopy(edge.exported_program())})
            edge.to_executorch()
    except Exception:
        return "does not lower"
    with torch.no_grad():
        found = [decibels(runner("forward", list(given))[0], wanted) for given, wanted in loaded.calls]
    worst = min(found)
    shown = f"{math.floor(worst)} dB" if math.isfinite(worst) else "NaN or inf"
    if worst < MIN_SNR_DB:
        shown += f" ({sum(each < MIN_SNR_DB for each in found)} of {len(found)} fail)"
    nodes = partitioner.plan.nodes if isinstance(partitioner, RulesPartitioner) else []
    if any(f.verdict == "warn" and f.rule in MEASURED for node in nodes for f in node.findings):
        shown += ", warned"
    return f"{len(runner.delegates['forward'])}, {shown}, {math.floor(100 * float16_share(runner))}%"


def row(name: str, columns: list[str]) -> str:
    kind, load = CHECKPOINTS[name]
    loaded, given = load(name), CoreMLBackend.generate_compile_specs(minimum_deployment_target=internals.opset(18))
    partitioners = {
        "stock": lambda: CoreMLPartitioner(compile_specs=given),
        "rules": lambda: RulesPartitioner(compile_specs=given),
    }
    cells = []
    for column in columns:
        try:
            cells.append(measure(lambda column=column: cell(loaded, partitioners[column]())).result)  # type: ignore[misc]
        except BrokenProcessPool:
            cells.append("the process dies")
    return f"| `{name}` | {kind} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts of the checkpoints' names; all of them by default")
    parser.add_argument("--columns", nargs="+", default=["stock", "rules"], choices=["stock", "rules"])
    args = parser.parse_args()
    # A forked process cannot use threads that its parent has started.
    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    print(f"| checkpoint | kind | {' | '.join(args.columns)} |\n|{' --- |' * (len(args.columns) + 2)}")
    for name in CHECKPOINTS:
        if not args.names or any(part in name for part in args.names):
            print(row(name, args.columns), flush=True)


if __name__ == "__main__":
    main()

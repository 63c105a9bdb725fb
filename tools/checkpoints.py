"""Lowers published checkpoints with their real weights, at float16 for iOS 18, beside the stock partitioner.

    python -m tools.checkpoints [NAME ...] [--columns rules]

Prints a Markdown table. The dB are those of the worst call against float32 eager, in the reference interpreter. Each
model is lowered on one plain example, and called on the varied inputs of tools/varied_inputs.py. The Neural Engine's
sums are simulated in every float16 product, by estimate.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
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
from engine.backend.coreml import internals
from engine.graph.planning.records import MEASURED
from engine.numerics.interpreter.fixed_point import estimated_sums, exact_in_float16
from engine.numerics.thresholds import MIN_SNR_DB
from engine.process_settings import silence
from engine.runtime.execution.edge import EdgeRunner
from tools.measuring import measure
from tools.published import CHECKPOINTS, Inputs, Loaded

HEADS = {
    "stock": ["stock"],
    "rules": ["rules", "with the Neural Engine's sums", "an ordinary input, without and with them"],
}
# A call below 30 dB is right if it is this near to the model's own result in PyTorch's float16.
NEAR_FLOAT16_DB = 3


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


def cells(loaded: Loaded, partitioner: Any, with_sums: bool) -> list[str]:
    """The cell of ordinary float16, and with `with_sums` the two of the Neural Engine's sums."""
    try:
        with silence(), contextlib.redirect_stderr(io.StringIO()):
            edge = to_edge_transform_and_lower(loaded.program, partitioner=[partitioner])
            runner = EdgeRunner({"forward": copy.deepcopy(edge.exported_program())})
            edge.to_executorch()
    except Exception:
        return ["does not lower"] + ["", ""] * with_sums
    shown = worst_call(loaded, runner)
    nodes = partitioner.plan.nodes if isinstance(partitioner, RulesPartitioner) else []
    if any(f.verdict == "warn" and f.rule in MEASURED for node in nodes for f in node.findings):
        shown += ", warned"
    found = [f"{len(runner.delegates['forward'])}, {shown}, {math.floor(100 * float16_share(runner))}%"]
    if with_sums:
        estimated = runner.with_arithmetic(lambda op: exact_in_float16(op) and estimated_sums)
        before, after = (call_decibels(each, *loaded.calls[1]) for each in (runner, estimated))
        found += [worst_call(loaded, estimated), f"{before:.1f}, {after:.1f}"]
    return found


def call_decibels(model: Any, given: Inputs, wanted: torch.Tensor) -> float:
    """Positions of padding, which no caller reads, do not count."""
    with torch.no_grad():
        got = model("forward", list(given))[0]
    return decibels(*(each[given[1].bool()] if len(given) > 1 else each for each in (got, wanted)))


def is_amplified(loaded: Loaded, call: tuple[Inputs, torch.Tensor], found: float) -> bool:
    """Whether the input makes the model amplify any rounding. A NaN or no signal at all excuses nothing."""
    return found > 0 and 0 < call_decibels(loaded.in_float16, *call) <= found + NEAR_FLOAT16_DB


def worst_call(loaded: Loaded, runner: EdgeRunner) -> str:
    found = [call_decibels(runner, *call) for call in loaded.calls]
    if not math.isfinite(worst := min(found)):
        return "NaN or inf"
    low = [(each, call) for each, call in zip(found, loaded.calls, strict=True) if each < MIN_SNR_DB]
    failing = sum(not is_amplified(loaded, call, each) for each, call in low)
    verdict = f"{failing} of {len(found)} fail" if failing else "as PyTorch's float16"
    return f"{math.floor(worst)} dB" + f" ({verdict})" * bool(low)


def row(name: str, columns: list[str]) -> str:
    kind, load = CHECKPOINTS[name]
    loaded, given = load(name), CoreMLBackend.generate_compile_specs(minimum_deployment_target=internals.opset(18))
    partitioners = {
        "stock": lambda: CoreMLPartitioner(compile_specs=given),
        "rules": lambda: RulesPartitioner(compile_specs=given),
    }
    found = []
    for column in columns:
        try:
            found += measure(functools.partial(cells, loaded, partitioners[column](), column == "rules")).result
        except BrokenProcessPool:
            found += ["the process dies"] * len(HEADS[column])
    return f"| `{name}` | {kind} | {' | '.join(found)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts of the checkpoints' names; all of them by default")
    parser.add_argument("--columns", nargs="+", default=["stock", "rules"], choices=["stock", "rules"])
    args = parser.parse_args()
    # A forked process cannot use threads that its parent has started.
    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    heads = [head for column in args.columns for head in HEADS[column]]
    print(f"| checkpoint | kind | {' | '.join(heads)} |\n|{' --- |' * (len(heads) + 2)}")
    for name in CHECKPOINTS:
        if not args.names or any(part in name for part in args.names):
            print(row(name, args.columns), flush=True)


if __name__ == "__main__":
    main()

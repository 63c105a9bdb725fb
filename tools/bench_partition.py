"""Times partition() alone, beside ExecuTorch's GroupBasedPartitioner, on a decoder with one refused op in each layer.

python -m tools.bench_partition [LAYERS ...]
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import coreml_partitioner
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.backend.canonical_partitioners.group_partitioner import GroupBasedPartitioner

from engine import RulesPartitioner
from engine.backend.coreml import internals
from engine.process_settings import silence
from examples import decoder
from tools.measuring import fastest

KEPT_WHOLE = [torch.ops.aten.linear.default, torch.ops.aten.scaled_dot_product_attention.default]


def compare(layers: int, runs: int) -> None:
    exported = decoder.export(1, layers=layers, width=16, heads=2, context=8, words=16)
    program = to_edge(exported, compile_config=EdgeCompileConfig(preserve_ops=KEPT_WHOLE)).exported_program()
    options: dict[str, Any] = {
        "compile_specs": CoreMLBackend.generate_compile_specs(minimum_deployment_target=internals.opset(18)),
        "skip_ops_for_coreml_delegation": ["aten.sigmoid.default"],
    }
    group, rules = coreml_partitioner.CoreMLPartitioner(**options), RulesPartitioner(trial=False, **options)
    results = fastest(
        runs,
        group=lambda: len(group.partition(program).partition_tags),
        rules=lambda: len(rules.partition(program).partition_tags),
    )
    nodes = sum(node.op == "call_function" for node in program.graph.nodes)
    for name, m in results.items():
        print(f"{nodes} nodes, {name}: {m.seconds:.3f} s, {m.extra_mb:.0f} MB extra, {m.result} partitions", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("layers", nargs="*", type=int, default=[12, 122])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    coreml_partitioner.CapabilityBasedPartitioner = GroupBasedPartitioner
    with silence():
        for layers in args.layers:
            compare(layers, args.runs)


if __name__ == "__main__":
    main()

"""Compares `engine ane` with the compute plans that Core ML made for small models on an M4 with macOS 27.0.1.

    python -m tools.m4.score [MODEL ...] [--chip NAME]

Each model is rebuilt and saved as a package. Every op counts, casts at the edges too. Exits 1 on any difference.
"""

from __future__ import annotations

import argparse
import csv
import gc
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from engine.backend.executorch.settings import Settings
from engine.language.rules.devices import Device
from engine.process_settings import silence
from engine.reports.neural_engine.op_support import judge_file
from tools.m4.models import MODELS, convert


def read_plans() -> dict[str, list[dict[str, str]]]:
    plans = defaultdict(list)
    with Path(__file__).with_name("plans.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader((line for line in file if line[0] != "#"), delimiter="\t"):
            plans[row["case"]].append(row)
    return dict(plans)


def outcomes(name: str, rows: list[dict[str, str]], settings: Settings) -> Iterator[tuple[str, str, str]]:
    """For each op: its type, and how its status and its device compare with the M4's."""
    with tempfile.TemporaryDirectory() as folder, silence():
        convert(*MODELS[name]).save(path := f"{folder}/model.mlpackage")
        (delegate,) = judge_file(Path(path), settings).delegates
    by_name = {op.name: op for op in delegate.ops + delegate.edge_casts}
    ops = [by_name[op.name] for op in delegate.basis.ops] if delegate.basis else []
    if [op.op for op in ops] != [row["op"] for row in rows]:
        raise SystemExit(f"{name} now converts to other ops than the M4 saw: {[op.op for op in ops]}")
    for op, row in zip(ops, rows, strict=True):
        right = (op.status == "eligible") == (row["supported"] == "yes")
        status = "no evidence" if op.status == "no evidence" else "status right" if right else "status wrong"
        yield op.op, status, f"on {row['preferred']}, {'right' if op.device == row['preferred'] else 'wrong'}"


def main() -> int:
    plans = read_plans()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--chip", default="M4")
    args = parser.parse_args()
    if unknown := set(args.models) - set(plans):
        parser.error(f"plans.tsv has no {', '.join(sorted(unknown))}")
    settings, counts = Settings(None, device=Device.named(args.chip, None)), Counter[str]()
    gc.freeze()  # Each conversion collects garbage, and would walk all of torch.
    for name in args.models or plans:
        for op, *results in outcomes(name, plans[name], settings):
            counts.update(results)
            if not all(result.endswith("right") for result in results):
                print(name, op, *results, sep="\t")
    print(dict(sorted(counts.items())))
    return int(not all(result.endswith("right") for result in counts))


if __name__ == "__main__":
    sys.exit(main())

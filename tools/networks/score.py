"""Compares `engine ane` with the compute plans that others published for whole networks.

    python -m tools.networks.score [NETWORK ...] [--cache FOLDER]

Rebuilding them all takes a few minutes, 5 GB of memory and 2 GB on disk. A network holds if the predicted share of its
ops on the Neural Engine is within 2 points of the device's. Exits 1 if any does not.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

import engine
from engine.process_settings import silence
from tools.networks import models

_MARGIN = 0.02


def holds(plan: dict[str, Any], folder: Path) -> bool:
    package = folder / f"{plan['name']}.mlpackage"
    with silence():
        if not package.exists():
            getattr(models, plan["builder"])(*plan.get("arguments", ())).save(str(package))
        prediction = engine.neural_engine(package, chip=plan["chip"], os=plan.get("os")).prediction
    ops = [op for delegate in prediction.delegates for op in delegate.ops + delegate.edge_casts]
    measured, predicted = plan["ane"] / (plan["ops"] or 1), sum(op.device == "ane" for op in ops) / len(ops)
    # The share of the work must at least agree with a network that is all on one side.
    work = prediction.estimated_share or 0
    agrees = work >= 0.9 if measured >= 0.99 else work <= 0.1 or measured > 0
    is_right = agrees and abs(measured - predicted) <= _MARGIN
    shares = f"device {measured:.1%} of ops", f"predicted {predicted:.1%} of ops and {work:.1%} of the work"
    print(plan["name"], plan["chip"], *shares, "holds" if is_right else "wrong", sep="\t", flush=True)
    return is_right


def main() -> int:
    plans = {plan["name"]: plan for plan in yaml.safe_load(Path(__file__).with_name("plans.yaml").read_bytes())}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("networks", nargs="*", metavar="NETWORK")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="Keeps the rebuilt packages for the next run.")
    args = parser.parse_args()
    if unknown := set(args.networks) - set(plans):
        parser.error(f"plans.yaml has no {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        results = [holds(plans[name], folder) for name in args.networks or plans]
    print(f"{sum(results)} of {len(results)} hold")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())

"""Why an op that the Neural Engine could run is expected to stay on the CPU. Imports no torch."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from engine.reports.neural_engine.eligibility import Basis, DelegateEligibility, MilOpPlan
from engine.reports.neural_engine.prediction import path_without
from engine.terminal import counted


class Staying(NamedTuple):
    reason: str
    # The ops that it names, which a rule keeps off the Neural Engine.
    cited: list[str]


def reasons_for_staying(delegate: DelegateEligibility) -> dict[str, Staying]:
    """Returns a reason for each such op, by name. An op that a rule keeps off the Neural Engine has its finding."""
    if (basis := delegate.basis) is None:
        return {}
    by_name = {op.name: op for op in delegate.ops + delegate.edge_casts}
    ops = [by_name[op.name] for op in basis.ops]
    backends = path_without(basis, {op.name for op in ops if op.exclusions}).backends
    savings = [
        op.microseconds[backend] - op.microseconds.get("ane", op.microseconds[backend])
        for op, backend in zip(basis.ops, backends, strict=True)
    ]
    reasons: dict[str, Staying] = {}
    for stays, run in itertools.groupby(range(len(ops)), lambda n: ops[n].device == "cpu" and not ops[n].exclusions):
        if stays:
            positions = list(run)
            first, last = positions[0], positions[-1]
            before, after = ops[first - 1] if first else None, ops[last + 1] if last + 1 < len(ops) else None
            reason = _reason(basis, last + 1 - first, sum(savings[first : last + 1]), before, after)
            staying = Staying(reason, [op.name for op in (before, after) if op and op.exclusions])
            reasons |= {op.name: staying for op in ops[first : last + 1]}
    return reasons


def _reason(basis: Basis, count: int, saving: float, before: MilOpPlan | None, after: MilOpPlan | None) -> str:
    """Explains a sequence of ops by what moving all of it would save, and what the switches at its ends would cost."""
    neighbours = [("after", before), ("before", after)]
    ends = " and ".join(
        f"{side} {op.op} `{op.name}` ({', '.join(dict.fromkeys(finding.rule for finding in op.exclusions))})"
        for side, op in neighbours
        if op and op.exclusions
    )
    subject = "it stands alone" if count == 1 else f"it is one of {counted(count, 'op')} in a row"
    place = f"{subject} {ends}".rstrip()
    if saving <= 0 or any(op and op.device == "ane" for _, op in neighbours):
        return f"{place}; the Neural Engine is not estimated to be faster there"
    charges = basis.charges
    cost = charges.launch.get("ane", 0) + charges.switch * bool(before)
    cost += charges.switch if after else charges.finish.get("ane", 0)
    saved = f"about {saving / 1000:,.3f} ms" if saving >= 0.5 else "under 0.001 ms"
    return (
        f"{place}; the Neural Engine would save {saved} there, and switching to it and back costs {cost / 1000:,.3f} ms"
    )

"""The timeline of a run: blocks whose widths are proportional to their FLOPs, and the strips inside each."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engine.report.rows import Row


class Span(NamedTuple):
    """A part of a block, in shares of its width."""

    kind: str
    start: float
    width: float
    # The names of its first and its last row.
    first: str
    last: str


@dataclass(frozen=True)
class Block:
    """A delegate, or the ops on the CPU between two delegates."""

    # Its index among the blocks of all methods.
    number: int
    rows: list[Row]

    @property
    def on_cpu(self) -> bool:
        return self.rows[0].node.partition is None

    @property
    def label(self) -> str:
        return "CPU" if self.on_cpu else f"Core ML {self.rows[0].node.partition}"

    @property
    def flops(self) -> int:
        return sum(row.node.flops for row in self.rows)

    @property
    def rules(self) -> list[str]:
        """The rules that put it on the CPU, most frequent first."""
        causes = (
            f.rule for row in self.rows for tag, f in row.findings.items() if tag.verdict == "cpu" and not f.cause
        )
        return [rule for rule, _ in Counter(causes).most_common()]

    @property
    def float16(self) -> list[Span]:
        return self._spans([next(iter(row.float16), "") for row in self.rows])

    @property
    def devices(self) -> list[Span]:
        """The spans by device. A node that was fused or folded away takes the device of the node before it."""
        own = [row.device if row.mil_ops else "" for row in self.rows]
        first = next(filter(None, own), "")
        return self._spans(list(itertools.accumulate(own, lambda before, device: device or before, initial=first))[1:])

    def _spans(self, kinds: list[str]) -> list[Span]:
        """Merges rows of one kind into spans. `kinds` has an entry for each row, empty if nothing is to be drawn."""
        spans, start, flops = [], 0.0, self.flops
        for kind, run in itertools.groupby(zip(kinds, self.rows, strict=True), lambda pair: pair[0]):
            rows = [row for _, row in run]
            width = sum(row.node.flops / flops if flops else 1 / len(self.rows) for row in rows)
            spans += [Span(kind, start, width, rows[0].name, rows[-1].name)] * bool(kind)
            start += width
        return spans


@dataclass(frozen=True)
class Run:
    method: str
    blocks: list[Block]

    @property
    def flops(self) -> int:
        return sum(block.flops for block in self.blocks)


def run_of(method: str, rows: list[Row], numbers: Iterator[int]) -> Run:
    """Groups rows into blocks in execution order. A CPU op is drawn just after the last delegate that it depends on."""
    turns: dict[str, int] = {}
    for node in (row.node for row in rows):
        waits_for = max((turns[name] for name in node.inputs), default=0)
        turns[node.name] = waits_for + waits_for % 2 if node.partition is None else 2 * node.partition + 1

    def turn(row: Row) -> int:
        return turns[row.node.name]

    groups = itertools.groupby(sorted(rows, key=turn), turn)
    return Run(method, [Block(next(numbers), list(group)) for _, group in groups])

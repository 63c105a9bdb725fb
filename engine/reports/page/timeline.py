"""The timeline of a run: blocks whose widths are proportional to their FLOPs, and the strips inside each."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engine.reports.neural_engine.eligibility import Eligibility, MilOpPlan
from engine.reports.page.rows import Row


class Span(NamedTuple):
    """A part of a block, in shares of its width."""

    kind: str
    start: float
    width: float
    # The names of its first and its last row.
    first: str
    last: str


class Piece(NamedTuple):
    row: Row
    flops: int
    # Empty for a node with no op of its own.
    device: str


@dataclass(frozen=True)
class Block:
    """A delegate, or the ops on the CPU between two delegates."""

    # Its index among the blocks of all methods.
    number: int
    rows: list[Row]
    # Its MIL ops that cannot be traced to a node.
    untraced: list[MilOpPlan]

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

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """What the strips share out. In a converted delegate these are its MIL ops, as in the headline figure."""
        if not any(row.mil_ops for row in self.rows):
            return [Piece(row, row.node.flops, "outside" if self.on_cpu else "") for row in self.rows]
        pieces = []
        for row in self.rows:
            pieces += [Piece(row, op.flops, op.device or "") for op in row.mil_ops] or [Piece(row, 0, "")]
        return pieces + [Piece(self.rows[-1], op.flops, op.device or "") for op in self.untraced]

    def marked(self, mark: str) -> list[Span]:
        return self._spans([(piece, mark * (mark in piece.row.float16)) for piece in self.pieces])

    @property
    def devices(self) -> list[Span]:
        return self._spans([(piece, piece.device) for piece in self.pieces if piece.device])

    def _spans(self, kinds: list[tuple[Piece, str]]) -> list[Span]:
        """Merges pieces of one kind into spans. An empty kind is not drawn."""
        spans, start, flops = [], 0.0, sum(piece.flops for piece, _ in kinds)
        for kind, run in itertools.groupby(kinds, lambda pair: pair[1]):
            pieces = [piece for piece, _ in run]
            width = sum(piece.flops / flops if flops else 1 / len(kinds) for piece in pieces)
            spans += [Span(kind, start, width, pieces[0].row.name, pieces[-1].row.name)] * bool(kind)
            start += width
        return spans


@dataclass(frozen=True)
class Run:
    method: str
    blocks: list[Block]

    @property
    def flops(self) -> int:
        return sum(block.flops for block in self.blocks)


def run_of(method: str, rows: list[Row], eligibility: Eligibility | None, numbers: Iterator[int]) -> Run:
    """Groups rows into blocks in execution order. A CPU op is drawn just after the last delegate that it depends on."""
    turns: dict[str, int] = {}
    for node in (row.node for row in rows):
        waits_for = max((turns[name] for name in node.inputs), default=0)
        turns[node.name] = waits_for + waits_for % 2 if node.partition is None else 2 * node.partition + 1

    def turn(row: Row) -> int:
        return turns[row.node.name]

    groups = itertools.groupby(sorted(rows, key=turn), turn)
    delegates = eligibility.delegates if eligibility else []
    untraced = {2 * each.delegate + 1: [op for op in each.ops if op.node is None] for each in delegates}
    return Run(method, [Block(next(numbers), list(group), untraced.get(key, [])) for key, group in groups])

"""The subjects of boundary, partition and state rules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from engine.graph.facts.declarations import Declared, fact
from engine.graph.facts.nodes import TARGET_NAMES, Call, Value
from engine.graph.ops import OpName
from engine.language.rules.versions import Environment


class _Subject(Declared):
    environment: Environment

    def lookup(self, name: str) -> Any:
        return getattr(self.environment if name in TARGET_NAMES else self, name)


@dataclass
class Crossing(_Subject):
    """A value that crosses a partition boundary, and its consumer or producer inside the partition."""

    environment: Environment
    crossing: Value
    inside: Call
    # The ops on the other side that run outside Core ML.
    outside: tuple[str, ...] = ()

    @fact("value")
    def value(self) -> Value:
        """The tensor or size that crosses."""
        return self.crossing

    @fact("node")
    def node(self) -> Call:
        """The op inside Core ML that consumes or produces it. The verdict applies to this op."""
        return self.inside

    @fact("bool")
    def enters(self) -> bool:
        """Whether the op reads it from outside its partition."""
        return self.crossing.made_by is not self.inside

    @fact("bool")
    def leaves(self) -> bool:
        """Whether the op produces it, and it is returned or read outside the partition."""
        return self.crossing.made_by is self.inside

    @fact("bool")
    def read_on_cpu(self) -> bool:
        """Whether it leaves the partition and an op outside Core ML reads it."""
        return self.leaves and bool(self.outside)

    @fact("list[str]")
    def cpu_ops(self) -> list[str]:
        """The ops outside Core ML that read it if it leaves, or the one that produces it if it enters."""
        return list(map(OpName, self.outside))


@dataclass
class Partition(_Subject):
    environment: Environment
    calls: list[Call]
    entering: list[Value]
    leaving: list[Value]

    @fact("list[node]")
    def nodes(self) -> list[Call]:
        """Its ops. A `cpu` verdict applies to all of them."""
        return self.calls

    @fact("list[value]")
    def inputs(self) -> list[Value]:
        """The values that it reads from outside, without weights."""
        return self.entering

    @fact("list[value]")
    def outputs(self) -> list[Value]:
        """The values that it returns."""
        return self.leaving


@dataclass(frozen=True)
class Host:
    """The delegate that would hold a buffer as its state."""

    compute_units: str = "cpu_only"
    flexibility: str = "fixed"
    flops: int = 0
    elements: int = 0
    states: int = 1


@dataclass
class Buffer(_Subject):
    environment: Environment
    stored: Value
    together: bool
    written: Value
    handed_back: list[Value]
    host: Host

    @fact("value")
    def buffer(self) -> Value:
        """A buffer that the model writes. Its `values`, `low` and `high` are the initial ones."""
        return self.stored

    @fact("value")
    def new_value(self) -> Value:
        """What the model writes to it."""
        return self.written

    @fact("list[value]")
    def outputs(self) -> list[Value]:
        """The outputs of the partition that computes the new value, without the new values of buffers."""
        return self.handed_back

    @fact("bool")
    def in_one_partition(self) -> bool:
        """Whether one partition alone reads and writes it, so that it could be Core ML state."""
        return self.together

    @fact("bool")
    def in_other_methods(self) -> bool:
        """Whether another method uses a buffer of the same name, shape and dtype."""
        return self.stored.shared

    @fact("str")
    def compute_units(self) -> str:
        """With `in_one_partition`, where it may run: `'all'`, `'cpu_and_ne'`, `'cpu_and_gpu'` or `'cpu_only'`."""
        return self.host.compute_units

    @fact("str")
    def flexibility(self) -> str:
        """With `in_one_partition`, that partition's input shapes: `'fixed'`, `'enumerated'` or `'range'`."""
        return self.host.flexibility

    @fact("number")
    def partition_flops(self) -> int:
        """With `in_one_partition`, the estimated arithmetic of that partition."""
        return self.host.flops

    @fact("number")
    def partition_elements(self) -> int:
        """With `in_one_partition`, how many elements that partition's ops read and write, at the example's sizes."""
        return self.host.elements

    @fact("number")
    def partition_states(self) -> int:
        """With `in_one_partition`, how many buffers would be that partition's state, if each were judged alone."""
        return self.host.states

"""Builds a program that has the shape of a pattern, with every choice and every open argument drawn at random."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from engine.authoring.fuzz.arguments import ArgumentSource, Slot, slots_of
from engine.authoring.fuzz.programs import Ref, Setting, SmallProgram, Step
from engine.graph import ops
from engine.graph.op_groups import ops_in_group
from engine.language.patterns.parser import Anything, Either, Items, Literal, Op, Pattern
from engine.numerics.notation import Input


def from_pattern(pattern: Pattern, setting: Setting, source: ArgumentSource, like: torch.Tensor) -> SmallProgram:
    """Its tensors start out as `like` is. It may not be valid."""
    builder = _Builder(SmallProgram(setting), source, like)
    result = builder.value(pattern, Slot("", "tensor"), may_be_number=False)
    return replace(builder.program, outputs=(result,))


def is_in_exported_graphs(op: str) -> bool:
    """ExecuTorch's own forms of an op appear only once it has made the edge graph."""
    if op.startswith("mil."):
        return True
    if not op.startswith("aten.") or (overload := ops.overload_named(op)) is None:
        return False
    # The scatters into views have the tag too.
    is_copy_of_view = torch.Tag.view_copy in overload.tags and op.split(".")[1].endswith("_copy")
    return not is_copy_of_view or op in ops_in_group("EXPORTED_VIEW_COPIES")


class _Builder:
    def __init__(self, program: SmallProgram, source: ArgumentSource, like: torch.Tensor) -> None:
        self.program, self._source, self._rng, self._like = program, source, source.rng, like
        self._bound: dict[str, Any] = {}
        # A part that a pattern repeats, such as the centred input of a norm, is usually one node.
        self._built: dict[str, Ref] = {}

    def value(self, pattern: Pattern, slot: Slot, may_be_number: bool) -> Any:
        match pattern:
            case Literal(value):
                return value
            case Items(items):
                return [self.value(item, replace(slot, is_list=False), False) for item in items]
            case Either(choices):
                return self.value(self._rng.choice(choices), slot, may_be_number)
            case Anything(name):
                if name == "_" or name not in self._bound:
                    self._bound[name] = self._anything(slot, may_be_number)
                return self._bound[name]
        assert isinstance(pattern, Op)
        if pattern.text not in self._built or self._rng.random() < 0.3:
            self._built[pattern.text] = self._op(pattern)
        if pattern.name:
            self._bound[pattern.name] = self._built[pattern.text]
        return self._built[pattern.text]

    def _anything(self, slot: Slot, may_be_number: bool) -> Any:
        choice = self._rng.random()
        if slot.kind == "tensor" and may_be_number and choice < 0.35:
            return self._source.number("float")
        if slot.kind == "tensor" and may_be_number and choice < 0.5:
            number = torch.tensor(self._source.number("float"), dtype=torch.float32)
            self.program, ref = self.program.with_input(Input(number, "const", {}))
            return ref
        self.program, value = self._source.fresh(self.program, slot, self._like)
        return value

    def _op(self, pattern: Op) -> Ref:
        fitting = [op for op in sorted(pattern.ops) if is_in_exported_graphs(op) and _fits(pattern, slots_of(op))]
        op = self._rng.choice(fitting)
        slots = slots_of(op)
        args = list(pattern.args)[:: -1 if pattern.commutes and self._rng.random() < 0.25 else 1]
        given = dict(zip((slot.name for slot in slots), args, strict=False)) | dict(pattern.kwargs)
        arguments = {}
        for position, slot in enumerate(slots):
            if slot.name in given:
                arguments[slot.name] = self.value(given[slot.name], slot, may_be_number=position > 0)
            elif slot.required or (pattern.open and slot.kind != "other" and self._rng.random() < 0.15):
                arguments[slot.name] = self._anything(slot, may_be_number=False)
        self.program, ref = self.program.with_step(Step(op, arguments))
        return ref


def _fits(pattern: Op, slots: list[Slot]) -> bool:
    return len(pattern.args) <= len(slots) and set(pattern.kwargs) <= {slot.name for slot in slots}

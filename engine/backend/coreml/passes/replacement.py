"""Replaces a MIL op with what a rule's `replace:` builds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from coremltools.converters.mil import Builder as mb

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast_exactly, wrap
from engine.backend.coreml.facts import MilOp, MilValue, dtype_of
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import Function
from engine.language.rules.rulebook import Firing
from engine.numerics.equivalence import Mismatch


@dataclass(frozen=True)
class _ReplaceSubject:
    """The subject of a `replace:` expression: the op, with its operands as MilTensors."""

    op: MilOp

    def lookup(self, name: str) -> Any:
        found = self.op.lookup(name)
        return found if name in ("result", "results") else _as_tensor(found)


def _stock(frame: Frame, **changes: Any) -> Any:
    operation = frame.subject.op.operation
    arguments = {name: wrap(given) for name, given in operation.inputs.items()}
    return call(operation.op_type, **arguments | changes)


STOCK_OP = Function(
    _stock,
    "any",
    "stock(name=value)",
    "The op itself, with arguments replaced.",
    takes_frame=True,
    names_arguments=True,
)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_tensor(item) for item in value]
    return MilTensor(value.var) if isinstance(value, MilValue) else value


def replace_op(op: MilOp, firing: Firing, validator: Callable[[Any, Any], Mismatch | None]) -> Mismatch | None:
    """Replaces the op, unless `validator` finds that the old and the new value differ.

    Anything built before a failure is dead code, which a later pass removes.
    """
    operation, block = op.operation, op.operation.enclosing_block
    assert firing.branch.replace is not None
    with internals.building(block, like=operation), mb.set_before_op(operation):
        built = firing.branch.replace(Frame(firing.subject(_ReplaceSubject(op), _as_tensor)))
        if not isinstance(built, MilTensor) or len(operation.outputs) != 1:
            raise TypeError("it must give one tensor, for an op that gives one")
        (old,) = operation.outputs
        new = cast_exactly(built, dtype_of(old)).var
        # A size that was dynamic may turn out to be fixed, once it is broadcast with a fixed one.
        if new.rank != old.rank or any(type(b) is int and a != b for a, b in zip(new.shape, old.shape, strict=True)):
            raise ValueError(f"it gives shape {list(new.shape)} for {list(old.shape)}")
        if mismatch := validator(old, new):
            return mismatch
        if old in block.outputs:
            new = mb.identity(x=new)  # The new value takes the output's name, and an input must keep its own.
        block.replace_uses_of_var_after_op(
            anchor_op=operation, old_var=old, new_var=new, force_replace=True, no_check_var_types=True
        )
        block.remove_ops([operation])
    return None

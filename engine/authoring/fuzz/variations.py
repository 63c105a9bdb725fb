"""Small random changes to a program: its shapes, dtypes, arguments and ops, and what is around its ops.

A change need not leave the program valid. The search drops those that torch refuses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from engine import limits, torch_internals
from engine.authoring.fuzz.arguments import ArgumentSource, Slot, slots_of
from engine.authoring.fuzz.programs import ITEM, SIZE, Ref, Setting, SmallProgram, Step, is_op, operand_slots
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.notation import Input

# Sums of these lengths pass what float16 counts exactly, and what it holds.
_LONG_AXES = (2500, 70_000)
_MOST_ELEMENTS = 1 << 23
_SPECIAL_CONSTANTS = (0.0, 1.0, -1.0, -math.inf, -3.4028234e38, 1e-12)


def reshaped(given: Input, shape: list[int], dynamic: Mapping[int, Any] | None = None) -> Input:
    """Its own values are repeated, so that indices stay valid and masks stay masks."""
    flat, count = given.tensor.flatten(), math.prod(shape)
    if count > _MOST_ELEMENTS:
        raise ValueError("the tensor would be too large")
    tensor = flat[torch.arange(count) % len(flat)].reshape(shape) if len(flat) else flat.new_zeros(shape)
    if tensor.is_floating_point() and count > len(flat) > 1 and bool(flat.isfinite().all()):
        tensor = tensor * torch.linspace(0.6, 1.4, count).reshape(shape).to(tensor.dtype)
    if not given.tensor.is_contiguous() and len(shape) == 4:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    kept = (given.dynamic if dynamic is None else dynamic).items()
    return Input(tensor, given.role, {dim: (shape[dim], 4 * shape[dim]) for dim, _ in kept if shape[dim] > 1})


def with_size(program: SmallProgram, old: int, new: int, in_arguments: bool = False) -> SmallProgram:
    """Every size of `old` becomes `new`."""
    inputs = {
        name: reshaped(given, [new if size == old else size for size in given.tensor.shape])
        for name, given in program.inputs.items()
        if old in given.tensor.shape
    }
    program = replace(program, inputs=program.inputs | inputs)
    return program.mapped(lambda leaf: new if type(leaf) is int and leaf == old else leaf) if in_arguments else program


def grown(program: SmallProgram) -> SmallProgram:
    """Every dynamic size is doubled."""
    inputs = {
        name: reshaped(given, [size * (1 + (dim in given.dynamic)) for dim, size in enumerate(given.tensor.shape)])
        for name, given in program.inputs.items()
    }
    return replace(program, inputs=inputs)


def without_first_dim(given: Input) -> Input:
    dynamic = {dim - 1: bounds for dim, bounds in given.dynamic.items() if dim}
    return reshaped(given, list(given.tensor.shape[1:]), dynamic)


def cut_at(program: SmallProgram, name: str, value: torch.Tensor) -> SmallProgram:
    """A step's result becomes an input."""
    program, ref = program.with_input(Input(value.resolve_conj().contiguous().clone(), "input", {}))
    return program.substituted(Ref(name), ref)


class Variations:
    def __init__(self, source: ArgumentSource, settings: Sequence[Setting], ops: Sequence[str], through: Sequence[str]):
        """`ops` are those that the rule names, and `through` those that its patterns look through."""
        self._source, self._rng, self._settings, self._ops, self._through = source, source.rng, settings, ops, through
        self._values: Mapping[str, Any] = {}
        weighted: list[tuple[Callable[[SmallProgram], SmallProgram], float]] = [
            (self._argument, 8),
            (self._size, 3),
            (self._one_size, 2),
            (self._broadcast, 2),
            (self._rank, 3),
            (self._dtype, 2),
            (self._role, 1.5),
            (self._constant_values, 1),
            (self._dynamic, 0.8),
            (self._operand, 1.5),
            (self._op, 2 * (len(ops) > 1)),
            (self._insert, 4 * bool(through)),
            (self._output, 1),
            (self._setting, 1.5 * (len(settings) > 1)),
            (self._long_axis, 0.3),
            (self._layout, 0.3),
        ]
        self._changes, self._weights = zip(*weighted, strict=True)

    def vary(self, program: SmallProgram, values: Mapping[str, Any], op: str | None = None) -> SmallProgram:
        """`values` are those of its inputs and steps, as far as they are known. `op` is one that it should call."""
        self._values = values
        if op:
            program = self._op(program, op)
        for change in self._rng.choices(
            self._changes, self._weights, k=self._rng.choice((1, 1, 1, 2, 2, 3)) - bool(op)
        ):
            program = change(program).pruned()
        return program.pruned()

    def _pick_input(self, program: SmallProgram) -> tuple[str, Input]:
        return self._rng.choice(list(program.inputs.items()))

    def _pick_step(self, program: SmallProgram) -> tuple[str, Step]:
        """The rule's own ops are chosen most often."""
        steps = [(name, step) for name, step in program.steps.items() if is_op(step)]
        return self._rng.choices(steps, [4 if step.op in self._ops else 1 for _, step in steps])[0]

    def _tensor_at(self, program: SmallProgram, ref: Ref | None) -> torch.Tensor:
        value = ref and (program.inputs[ref.name].tensor if ref.name in program.inputs else self._values.get(ref.name))
        return value if torch.is_tensor(value) else next((g.tensor for g in program.inputs.values()), torch.zeros(2, 3))

    def _argument(self, program: SmallProgram) -> SmallProgram:
        name, step = self._pick_step(program)
        like, given = self._tensor_at(program, next(iter(step.refs()), None)), step.arguments
        slots = [s for s in slots_of(step.op) if s.kind != "other" and not (s.required and _holds_tensor(given, s))]
        slot = self._rng.choices(slots, [3 if slot.name in given else 1 for slot in slots])[0]
        old = given.get(slot.name, slot.default)
        if slot.name in given and not slot.required and (isinstance(old, Ref) or self._rng.random() < 0.15):
            return program.with_arguments(name, {key: value for key, value in given.items() if key != slot.name})
        if slot.kind == "tensor" and old is None:
            sizes = list(like.shape)
            shape = self._rng.choice([sizes, sizes[-1:], sizes[1:2], sizes[-2:], sizes[:-1] + sizes[-2:-1]])
            if math.prod(shape) > limits.EXAMPLE_ELEMENTS:
                return program  # The square of a long axis would fill the memory.
            program, new = self._source.fresh(program, slot, like.new_zeros(shape))
        else:
            new = self._source.literal(slot, old, list(like.shape))
        return program.with_arguments(name, given | {slot.name: new})

    def _new_size(self, old: int) -> int:
        named = [size for size in self._source.integers if size > 8]
        if named and self._rng.random() < 0.15:
            return self._rng.choice(named)
        return self._rng.choice([1, 2, 3, 4, 5, 6, 7, old + 1, max(old - 1, 1), 2 * old if old < 1000 else old + 7])

    def _size(self, program: SmallProgram) -> SmallProgram:
        old = self._rng.choice(self._pick_input(program)[1].tensor.shape)
        return with_size(program, old, self._new_size(old), in_arguments=old > 2 and self._rng.random() < 0.5)

    def _long_axis(self, program: SmallProgram) -> SmallProgram:
        old = self._rng.choice(self._pick_input(program)[1].tensor.shape)
        return with_size(program, old, self._rng.choice(_LONG_AXES), in_arguments=old > 2)

    def _one_size(self, program: SmallProgram) -> SmallProgram:
        """One axis, counted from either end, in one input or in all that have it."""
        name, given = self._pick_input(program)
        dim = self._rng.randrange(-given.tensor.dim(), given.tensor.dim())
        old, alone = given.tensor.shape[dim], self._rng.random() < 0.4
        new, changed = self._new_size(old), {}
        for other, each in program.inputs.items():
            shape = list(each.tensor.shape)
            if (other == name or not alone) and -len(shape) <= dim < len(shape) and shape[dim] == old:
                shape[dim] = new
                changed[other] = reshaped(each, shape)
        return replace(program, inputs=program.inputs | changed)

    def _broadcast(self, program: SmallProgram) -> SmallProgram:
        name, given = self._pick_input(program)
        shape = list(given.tensor.shape)
        if self._rng.random() < 0.3:
            return program.with_input(without_first_dim(given), name)[0]
        shape[self._rng.randrange(len(shape))] = 1
        return program.with_input(reshaped(given, shape if self._rng.random() < 0.85 else [], {}), name)[0]

    def _rank(self, program: SmallProgram) -> SmallProgram:
        """Of one input, or of all that have its rank."""
        name, given = self._pick_input(program)
        added = [self._rng.choice((1, 2, 3)) for _ in range(self._rng.choice((0, 1, 1, 1, 2, 6 - given.tensor.dim())))]
        alone, at_end, changed = self._rng.random() < 0.3, self._rng.random() < 0.2, {}
        for other, each in program.inputs.items():
            if other == name or (not alone and each.tensor.dim() == given.tensor.dim()):
                shape, shift = list(each.tensor.shape), len(added) * (not at_end)
                dynamic = {dim + shift: bounds for dim, bounds in each.dynamic.items()}
                grown = reshaped(each, shape + added if at_end else added + shape, dynamic)
                changed[other] = grown if added else without_first_dim(each)
        return replace(program, inputs=program.inputs | changed)

    def _dtype(self, program: SmallProgram) -> SmallProgram:
        """Of one input, or of all that have its dtype."""
        name, given = self._pick_input(program)
        dtype, alone = getattr(torch, self._rng.choice(self._source.dtypes)), self._rng.random() < 0.4
        changed = {
            other: replace(each, tensor=self._source.tensor(list(each.tensor.shape), dtype))
            for other, each in program.inputs.items()
            if other == name or (not alone and each.tensor.dtype == given.tensor.dtype)
        }
        return replace(program, inputs=program.inputs | changed)

    def _role(self, program: SmallProgram) -> SmallProgram:
        name, given = self._pick_input(program)
        return program.with_input(Input(given.tensor, "input" if given.role == "const" else "const", {}), name)[0]

    def _constant_values(self, program: SmallProgram) -> SmallProgram:
        name, given = self._rng.choice([item for item in program.inputs.items() if item[1].role == "const"])
        tensor = self._source.tensor(list(given.tensor.shape), given.tensor.dtype)
        if tensor.is_floating_point() and self._rng.random() < 0.5:
            number = self._rng.choice([*_SPECIAL_CONSTANTS, self._source.number("float")])
            number = number if abs(number) <= FLOAT16_MAX or self._source.is_about_masks else 1.0
            tensor = torch.where((tensor > 0) | (tensor.numel() == 1), torch.tensor(number).to(tensor.dtype), 0)
        elif tensor.dtype.is_signed and not tensor.is_floating_point():
            tensor = self._rng.choice(
                [-tensor, tensor % 2, -given.tensor, given.tensor.flip(list(range(tensor.dim())))]
            )
        return program.with_input(replace(given, tensor=tensor), name)[0]

    def _dynamic(self, program: SmallProgram) -> SmallProgram:
        """One size, in every input that has it, turns dynamic. Or all turn static."""
        size = self._rng.choice(self._pick_input(program)[1].tensor.shape)
        is_static = not any(given.dynamic for given in program.inputs.values()) or self._rng.random() < 0.5
        changed = {}
        for name, given in program.inputs.items():
            dims = [dim for dim, own in enumerate(given.tensor.shape) if own == size > 1 and given.role == "input"]
            dynamic = given.dynamic | dict.fromkeys(dims, (size, 4 * size)) if is_static else {}
            changed[name] = replace(given, dynamic=dynamic)
        return replace(program, inputs=changed)

    def _layout(self, program: SmallProgram) -> SmallProgram:
        name, given = self._pick_input(program)
        tensor = given.tensor.contiguous(memory_format=torch.channels_last)
        return program.with_input(replace(given, tensor=tensor), name)[0]

    def _rewired(self, program: SmallProgram, change: Callable[[SmallProgram, Ref], Any]) -> SmallProgram:
        """One operand of one step is replaced by what `change` makes of it."""
        name, parameter, position = self._rng.choice(list(operand_slots(program)))
        arguments = program.steps[name].arguments
        old = arguments[parameter] if position is None else arguments[parameter][position]
        program, new = change(program, old)
        if position is not None:
            new = [new if n == position else item for n, item in enumerate(arguments[parameter])]
        return program.with_arguments(name, arguments | {parameter: new})

    def _operand(self, program: SmallProgram) -> SmallProgram:
        """A number, another input of the program, or a new one."""

        def other(program: SmallProgram, old: Ref) -> Any:
            choice = self._rng.random()
            if choice < 0.3:
                return program, self._source.number()
            if choice < 0.55:
                return program, Ref(self._pick_input(program)[0])
            return self._source.fresh(program, Slot("", "tensor"), self._tensor_at(program, old))

        return self._rewired(program, other)

    def _insert(self, program: SmallProgram) -> SmallProgram:
        """An op that patterns look through, on one edge. It is often a pair of casts, or the same op twice."""

        def wrapped(program: SmallProgram, old: Ref) -> Any:
            like, op = self._tensor_at(program, old), self._rng.choice(self._through)
            first, *slots = slots_of(op)
            arguments: dict[str, Any] = {first.name: old}
            for slot in (slot for slot in slots if slot.required or slot.name == "dtype"):
                neutral: dict[str, Any] = {"dtype": self._rng.choice(self._source.dtypes), "size": list(like.shape)}
                neutral |= {"other": self._rng.choice((0, 1, 1.0)), "y": self._rng.choice((0.0, 1.0))}
                if slot.name in neutral and self._rng.random() < 0.8:
                    arguments[slot.name] = neutral[slot.name]
                else:
                    program, arguments[slot.name] = self._source.fresh(program, slot, like)
            if op.startswith("mil.") and "dtype" in arguments:
                arguments["dtype"] = self._rng.choice(("fp16", "fp32", "int32", "bool"))
            program, ref = program.with_step(Step(op, arguments))
            if "dtype" in arguments and self._rng.random() < 0.7:
                back = "fp32" if op.startswith("mil.") else str(like.dtype).removeprefix("torch.")
                program, ref = program.with_step(Step(op, {first.name: ref, "dtype": back}))
            return program, ref

        once = self._rewired(program, wrapped)
        return self._rewired(once.pruned(), wrapped) if self._rng.random() < 0.3 else once

    def _op(self, program: SmallProgram, op: str | None = None) -> SmallProgram:
        """Another of the rule's ops, with the arguments that carry over by name or by position."""
        own = [item for item in program.steps.items() if item[1].op in self._ops]
        name, step = self._rng.choice(own) if own else self._pick_step(program)
        op, like = op or self._rng.choice(self._ops), self._tensor_at(program, next(iter(step.refs()), None))
        old_slots, arguments = slots_of(step.op), {}
        for position, slot in enumerate(slots_of(op)):
            alike = [old for old in old_slots if old.name == slot.name] or old_slots[position : position + 1]
            if alike and alike[0].name in step.arguments and _carries_over(alike[0], slot, step.arguments):
                value = step.arguments[alike[0].name]
                arguments[slot.name] = value if slot.is_list == isinstance(value, list) else _relisted(value)
            elif slot.required:
                program, arguments[slot.name] = self._source.fresh(program, slot, like)
        program = program.with_step(Step(op, arguments), name)[0]
        # What read the old result may not fit the new one.
        return replace(program, outputs=(Ref(name),)) if self._rng.random() < 0.6 else program

    def _output(self, program: SmallProgram) -> SmallProgram:
        """An inner value gets a second user, the results get a first one, or one of several results goes unused."""
        choice, name = self._rng.random(), self._rng.choice([n for n, s in program.steps.items() if s.op != SIZE])
        if choice < 0.35:
            return replace(program, outputs=(*program.outputs, Ref(name)))
        if choice < 0.6 and len(program.outputs) > 1:
            return replace(program, outputs=(self._rng.choice(program.outputs),))
        if choice < 0.6:
            program, first = program.with_step(Step(ITEM, {"a": program.outputs[0], "b": 0}))
            return replace(program, outputs=(first,))
        reader = Step("mil.abs", {"x": program.outputs[0]})
        program, ref = program.with_step(
            reader if program.is_mil else Step("aten.neg.default", {"self": program.outputs[0]})
        )
        return replace(program, outputs=(ref, *program.outputs[1:]))

    def _setting(self, program: SmallProgram) -> SmallProgram:
        return replace(program, setting=self._rng.choice(self._settings))


def _holds_tensor(arguments: Mapping[str, Any], slot: Slot) -> bool:
    return isinstance(arguments.get(slot.name), Ref)


def _carries_over(old: Slot, new: Slot, arguments: Mapping[str, Any]) -> bool:
    has_tensor = any(isinstance(leaf, Ref) for leaf in torch_internals.tree_leaves(arguments[old.name]))
    numbers = {old.kind, new.kind} <= {"tensor", "scalar", "float"} and not has_tensor and new.kind != "tensor"
    return arguments[old.name] not in (None, []) and (old.kind == new.kind or numbers)


def _relisted(value: Any) -> Any:
    return value[0] if isinstance(value, list) else [value]

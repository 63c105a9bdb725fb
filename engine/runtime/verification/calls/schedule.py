"""The calls that a program is verified on, in order, each with eager's results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.backend.executorch.samples import Sample, examples_of
from engine.errors import EngineError, first_line
from engine.graph.evaluation.eager import Chooser, identical
from engine.graph.inputs.generator import InputGenerator, is_ordinary, resized
from engine.graph.inputs.input_roles import InputRole, roles_of
from engine.graph.inputs.shapes import DynamicSizes, Shapes, each_enumerated, outside_its_range
from engine.runtime.verification.calls.eager import Eager, EagerResult, ValueKey
from engine.runtime.verification.calls.reference import Reference

STATEFUL_CALLS = 3


@dataclass(frozen=True)
class MethodCall:
    label: str
    method: str
    inputs: list[Any]
    wanted: EagerResult
    # Whether its inputs were generated, and so may be unlike any real ones.
    seeded: bool = False
    # Whether they are a sample or the example.
    is_given: bool = False
    # By node, the choices in which eager and the lowered program agree.
    picks: Mapping[Any, Any] = field(default_factory=dict)


class CallSchedule:
    """Makes the calls: the samples or examples, further steps if there is state, other sizes, and generated values."""

    def __init__(
        self,
        reference: Reference,
        samples: Sequence[Sample],
        enumerated: Mapping[str, Mapping[int, list[list[int]]]],
        notes: list[str],
        seeds: bool,
    ) -> None:
        programs = reference.programs
        self.programs, self.samples, self.enumerated, self.notes = programs, samples, enumerated, notes
        self.eager, self._seeds, self._generator = Eager(reference), seeds, InputGenerator()
        self._roles = {method: roles_of(program) for method, program in programs.items()}
        # By method: its latest inputs after any mutation, the shapes tried so far, and the nodes with extreme values.
        self._latest: dict[str, list[Any]] = {}
        self._shapes: dict[str, list[Shapes]] = {method: [] for method in programs}
        self._extreme: dict[str, set[Any]] = {method: set() for method in programs}
        self._next_position = 0
        self.stateful = False

    def calls(self, holds_state: bool) -> Iterator[MethodCall]:
        """Yields the calls.

        `holds_state` is whether the lowered program has state, which an example may leave unchanged.
        """
        self.stateful = holds_state
        for number, sample in enumerate(self.samples, start=1):
            if problem := outside_its_range(self.programs[sample.method], sample.inputs):
                raise EngineError(f"samples[{number - 1}]: {problem}")
            yield self._given_call(f"sample {number}", sample.method, sample.inputs)
        unsampled = {method: program for method, program in self.programs.items() if method not in self._latest}
        for example in examples_of(unsampled):
            yield self._given_call("example", example.method, self._with_enumerated_shape(example))
        if missing := [method for method in unsampled if method not in self._latest]:
            which = f"method {missing[0]!r}" if len(self.programs) > 1 else "the program"
            raise EngineError(f"{which} was saved without example inputs, so give samples to verify it on")
        for number in range(2, STATEFUL_CALLS + 1) if self.stateful else ():
            for method in unsampled:
                yield from self._derived_call(f"call {number}", method, self._varied(method, self._step))
        sizes = {method: DynamicSizes(program) for method, program in self.programs.items()}
        for method, enumerated in self.enumerated.items():
            for shapes in each_enumerated(enumerated) if enumerated else sizes[method].near_the_example():
                yield from self._resized_call(method, shapes)
        for method in self.programs if self._seeds else ():
            yield from self._generated_calls(method)
        # This call comes last, since it is the slowest and may fill a cache.
        for method in (method for method in self.programs if self._seeds and not self.enumerated[method]):
            largest = sizes[method].largest({})
            self.notes += [self._label(largest.shortfall, method)] if largest.shortfall else []
            yield from self._resized_call(method, largest.shapes)

    def _resized_call(self, method: str, shapes: Shapes) -> Iterator[MethodCall]:
        if not any(shapes.items() <= seen.items() for seen in self._shapes[method]):
            inputs = self._generator.at_shapes(self._latest[method], self._roles[method], shapes)
            yield from self._derived_call(" ".join(map(str, shapes.values())), method, inputs)

    def repeated(self, call: MethodCall, choose: Chooser | None = None) -> MethodCall:
        """Runs the latest call again, from the state that it started in."""
        self.eager.undo()
        return replace(call, wanted=self.eager(call.method, call.inputs, choose=choose))

    def _given_call(self, label: str, method: str, inputs: list[Any]) -> MethodCall:
        try:
            wanted = self.eager(method, inputs, watch=self._seeds)
        except Exception as error:
            which = "its own example inputs" if label == "example" else label
            raise EngineError(f"the model fails on {which}: {first_line(error)}") from None
        call = self._record(label, method, inputs, wanted)
        self._latest[method] = [wanted.values[ValueKey("input", position)] for position in range(len(inputs))]
        self._extreme[method] |= wanted.extreme
        return replace(call, is_given=True)

    def _derived_call(self, label: str, method: str, inputs: list[Any], seeded: bool = False) -> Iterator[MethodCall]:
        """Yields a call at the next free cache position or, if the cache is full, at the example's position."""
        problem = ""
        for attempt in self._positioned(method, inputs):
            try:
                wanted = self.eager(method, attempt, watch=seeded)
            except Exception as error:
                problem = first_line(error, 100)
                continue
            if wanted.extreme - self._extreme[method]:  # Outside the model's domain, as the log of a negative number.
                self.eager.undo()
                return
            yield self._record(label, method, attempt, wanted, seeded)
            return
        if not seeded:
            label = self._label(label, method)
            self.notes.append(f"{label} was skipped, since the model itself fails on it: {problem}")

    def _generated_calls(self, method: str) -> Iterator[MethodCall]:
        made, generator = 0, self._generator
        for draw in (generator.in_range, generator.out_of_range, generator.in_range):
            inputs = self._varied(method, draw)
            if made < 2 and not all(map(identical, inputs, self._latest[method])):
                for call in self._derived_call(f"seeded {made + 1}", method, inputs, seeded=True):
                    made += 1
                    yield call
        if not made and any(map(is_ordinary, self._latest[method])):
            which = f" for {method}" * (len(self.programs) > 1)
            self.notes.append(f"no other valid inputs were found{which}, so give samples to check more values")

    def _record(
        self, label: str, method: str, inputs: list[Any], wanted: EagerResult, seeded: bool = False
    ) -> MethodCall:
        self._shapes[method].append({n: list(value.shape) for n, value in enumerate(inputs) if hasattr(value, "shape")})
        for position, (value, role) in enumerate(zip(inputs, self._roles[method], strict=True)):
            if role.is_position and is_ordinary(value):
                self._next_position = max(self._next_position, int(value.max()) + 1)
            if not identical(left := wanted.values[ValueKey("input", position)], value):
                self.stateful = True
                if method in self._latest and self._latest[method][position].shape == left.shape:
                    self._latest[method][position] = left  # A cache passed as an input carries over to the next call.
        self.stateful |= bool(wanted.changed)
        return MethodCall(self._label(label, method), method, inputs, wanted, seeded)

    def _label(self, label: str, method: str) -> str:
        return f"{method}: {label}" if len(self.programs) > 1 else label

    def _step(self, value: Any, role: InputRole) -> Any:
        """Varies an input for the next step. Token ids are redrawn, so that the rows of a cache differ."""
        return (self._generator.in_range if role.vocabulary else self._generator.nudged)(value, role)

    def _varied(self, method: str, draw: Callable[[Any, InputRole], Any]) -> list[Any]:
        return [draw(value, role) for value, role in zip(self._latest[method], self._roles[method], strict=True)]

    def _positioned(self, method: str, inputs: list[Any]) -> Iterator[list[Any]]:
        moves = [role.is_position and is_ordinary(v) for v, role in zip(inputs, self._roles[method], strict=True)]
        if self.stateful and any(moves):
            step = self._next_position - min(int(v.min()) for v, moved in zip(inputs, moves, strict=True) if moved)
            yield [value + step if moved else value for value, moved in zip(inputs, moves, strict=True)]
        yield inputs

    def _with_enumerated_shape(self, example: Sample) -> list[Any]:
        """Resizes an example to an enumerated shape if it has none of them, since a device accepts no other."""
        enumerated = self.enumerated[example.method]
        if all(list(example.inputs[position].shape) in listed for position, listed in enumerated.items()):
            return example.inputs
        return resized(example.inputs, self._roles[example.method], {n: listed[0] for n, listed in enumerated.items()})

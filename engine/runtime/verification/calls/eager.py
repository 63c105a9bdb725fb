"""Runs the user's own programs in torch, op by op. It never changes their buffers."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from engine.graph.evaluation.discrete_choices import Choice, torch_choice
from engine.graph.evaluation.eager import Chooser, EagerInterpreter, cloned, identical, run_program, widened
from engine.graph.program import returned_nodes, user_inputs
from engine.numerics.perturbation import Perturbation
from engine.runtime.verification.calls.reference import Reference


class ValueKey(NamedTuple):
    """Where a call leaves a value: an output or an input by position, or a buffer by name."""

    kind: Literal["output", "input", "buffer"]
    key: Any


@dataclass
class EagerResult:
    # Every output and input, and the method's buffers.
    values: dict[ValueKey, Any]
    # The buffers before the call, and the names of those that it changed.
    before: dict[str, Tensor]
    changed: list[str]
    # The nodes that gave a NaN, or a value too large for float16. Empty unless they were watched.
    extreme: set[Any] = field(default_factory=set)


class PinnedChoices:
    """Makes some nodes take given picks, whatever their scores are. It keeps the choices that they would have made."""

    def __init__(self, picks: Mapping[Any, Tensor]) -> None:
        self._picks = picks
        self.choices: dict[Any, Choice] = {}

    def __call__(self, node: Any, args: Any, kwargs: Any, result: Any) -> Any:
        own = torch_choice(node.target, args, kwargs, result) if node in self._picks else None
        if own is None or own.picks.shape != self._picks[node].shape:
            return result
        self.choices[node] = own
        return own.as_result(self._picks[node], result)


class Eager:
    """Runs methods and tracks their buffers. Buffers with the same name and initial value are shared by all methods."""

    def __init__(self, reference: Reference, perturbation: Perturbation | None = None) -> None:
        self._reference, self._perturbation, programs = reference, perturbation, reference.programs
        # A call replaces a buffer that it changes, and never edits it.
        self._store: dict[tuple[str, str], Tensor] = {}
        self._slots: dict[str, dict[str, tuple[str, str]]] = {method: {} for method in programs}
        for method, program in programs.items():
            weights = reference.weights[method]
            for name in program.graph_signature.buffers:
                earlier = (slots[name] for slots in self._slots.values() if name in slots)
                slot = next((s for s in earlier if identical(self._store[s], weights[name])), (method, name))
                self._slots[method][name] = slot
                self._store.setdefault(slot, weights[name])
        self._previous = dict(self._store)

    def __call__(
        self, method: str, inputs: Sequence[Any], watch: bool = False, choose: Chooser | None = None
    ) -> EagerResult:
        """Runs one call. If it raises, the buffers are unchanged."""
        program, slots = self._reference.programs[method], self._slots[method]
        before = {name: self._store[slot] for name, slot in slots.items()}
        widens = method in self._reference.widened
        buffers = {name: self._input_copy(value) for name, value in before.items()}
        given = [self._input_copy(widened(value) if widens else value) for value in inputs]
        walk = EagerInterpreter(
            program.graph_module,
            self._perturbation,
            set() if watch else None,
            weights=_weights(program),
            widens=widens,
            choose=choose,
        )
        outputs = run_program(program, walk, self._reference.weights[method] | buffers, given)
        if widens:  # Inputs and outputs keep their dtypes.
            outputs = list(map(_as_declared, outputs, returned_nodes(program)))
            given = list(map(_as_declared, given, user_inputs(program)))
        changed = [name for name, value in buffers.items() if not identical(value, before[name])]
        self._previous = dict(self._store)
        self._store |= {slots[name]: buffers[name] for name in changed}
        values = {ValueKey("output", position): value for position, value in enumerate(outputs)}
        values |= {ValueKey("input", position): value for position, value in enumerate(given)}
        values |= {ValueKey("buffer", name): self._store[slot] for name, slot in slots.items()}
        return EagerResult(values, before, changed, walk.extreme or set())

    def undo(self) -> None:
        """Restores the buffers to their values before the latest call."""
        self._store = dict(self._previous)

    def rewound(self, perturbation: Perturbation) -> Eager:
        """Returns a perturbed copy that has the buffers from before the latest call."""
        other = copy.copy(self)
        other._perturbation = perturbation
        other.undo()
        return other

    def slot(self, method: str, name: str) -> tuple[str, str]:
        """Returns a key for the buffer that is the same in all methods that share it."""
        return self._slots[method][name]

    def _input_copy(self, value: Any) -> Any:
        return cloned(self._perturbation.stored(value) if self._perturbation else value)


def _weights(program: Any) -> list[Any]:
    """The placeholders of parameters and constants."""
    signature = program.graph_signature
    names = {*signature.inputs_to_parameters, *signature.inputs_to_lifted_tensor_constants}
    return [fx for fx in program.graph.find_nodes(op="placeholder") if fx.name in names]


def _as_declared(value: Any, node: Any) -> Any:
    return value.to(node.meta["val"].dtype) if isinstance(value, Tensor) else value

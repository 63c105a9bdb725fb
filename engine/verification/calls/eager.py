"""Runs the user's own programs in torch, op by op. It never changes their buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from engine.facts.program import weights_of
from engine.numerics.eager import EagerInterpreter, cloned, identical, run_program
from engine.numerics.perturbation import Perturbation


class ValueKey(NamedTuple):
    """Where a call leaves a value: an output or an input by position, or a buffer by name."""

    kind: Literal["output", "input", "buffer"]
    key: Any


@dataclass
class EagerResult:
    # Every output and input, and the method's buffers.
    values: dict[ValueKey, Any]
    # The buffers as the call found them, and those that it changed.
    before: dict[str, Tensor]
    changed: list[str]
    # The nodes that gave a NaN, or a value too large for float16. Empty unless they were watched.
    extreme: set[Any] = field(default_factory=set)


class Eager:
    """Buffers of one name, that start alike, are one buffer in all methods."""

    def __init__(self, programs: Mapping[str, Any], perturbation: Perturbation | None = None) -> None:
        self.programs, self.perturbation = programs, perturbation
        # A call replaces a buffer that it changes, and never edits it.
        self._store: dict[tuple[str, str], Tensor] = {}
        self._slots: dict[str, dict[str, tuple[str, str]]] = {method: {} for method in programs}
        for method, program in programs.items():
            weights = weights_of(program)
            for name in program.graph_signature.buffers:
                earlier = (slots[name] for slots in self._slots.values() if name in slots)
                slot = next((s for s in earlier if identical(self._store[s], weights[name])), (method, name))
                self._slots[method][name] = slot
                self._store.setdefault(slot, weights[name])
        self._previous = dict(self._store)

    def __call__(self, method: str, inputs: Sequence[Any], watch: bool = False) -> EagerResult:
        """If it raises, the buffers are as they were."""
        program, slots = self.programs[method], self._slots[method]
        before = {name: self._store[slot] for name, slot in slots.items()}
        buffers, given = {name: self._own(value) for name, value in before.items()}, [self._own(v) for v in inputs]
        walk = EagerInterpreter(program.graph_module, self.perturbation, set() if watch else None)
        outputs = run_program(program, walk, weights_of(program) | buffers, given)
        changed = [name for name, value in buffers.items() if not identical(value, before[name])]
        self._previous = dict(self._store)
        self._store |= {slots[name]: buffers[name] for name in changed}
        values = {ValueKey("output", position): value for position, value in enumerate(outputs)}
        values |= {ValueKey("input", position): value for position, value in enumerate(given)}
        values |= {ValueKey("buffer", name): self._store[slot] for name, slot in slots.items()}
        return EagerResult(values, before, changed, walk.extreme or set())

    def undo(self) -> None:
        """Takes back the latest call."""
        self._store = dict(self._previous)

    def slot(self, method: str, name: str) -> tuple[str, str]:
        """The same for all methods that share the buffer."""
        return self._slots[method][name]

    def _own(self, value: Any) -> Any:
        return cloned(self.perturbation.stored(value) if self.perturbation else value)

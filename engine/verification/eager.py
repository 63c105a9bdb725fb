"""Runs the user's own programs in torch, op by op. It never changes their buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind

from engine.executorch.internals import weights_of
from engine.facts.tensors import FLOAT16_MAX
from engine.verification.jitter import Jitter


class Place(NamedTuple):
    """Where a call leaves a value: an output or an input by position, or a buffer by name."""

    kind: Literal["output", "input", "buffer"]
    key: Any


@dataclass
class EagerResult:
    # Every output and input, and the method's buffers.
    values: dict[Place, Any]
    # The buffers as the call found them, and those that it changed.
    before: dict[str, Tensor]
    changed: list[str]
    # The nodes that gave a NaN, or a value too large for float16. Empty unless they were watched.
    extreme: set[Any] = field(default_factory=set)


class Eager:
    """Buffers of one name, that start alike, are one buffer in all methods."""

    def __init__(self, programs: Mapping[str, Any], jitter: Jitter | None = None) -> None:
        self.programs, self.jitter = programs, jitter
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
        walk = Walk(program.graph_module, self.jitter, set() if watch else None)
        outputs = run_program(program, walk, weights_of(program) | buffers, given)
        changed = [name for name, value in buffers.items() if not identical(value, before[name])]
        self._previous = dict(self._store)
        self._store |= {slots[name]: buffers[name] for name in changed}
        values = {Place("output", position): value for position, value in enumerate(outputs)}
        values |= {Place("input", position): value for position, value in enumerate(given)}
        values |= {Place("buffer", name): self._store[slot] for name, slot in slots.items()}
        return EagerResult(values, before, changed, walk.extreme or set())

    def undo(self) -> None:
        """Takes back the latest call."""
        self._store = dict(self._previous)

    def slot(self, method: str, name: str) -> tuple[str, str]:
        """The same for all methods that share the buffer."""
        return self._slots[method][name]

    def _own(self, value: Any) -> Any:
        return cloned(self.jitter.stored(value) if self.jitter else value)


def run_program(program: Any, walk: Any, data: Mapping[str, Any], inputs: list[Any]) -> list[Any]:
    """The user's outputs. What the program writes is written into `data`'s tensors and into `inputs`."""
    signature, given = program.graph_signature, iter(inputs)
    args = [next(given) if s.kind == InputKind.USER_INPUT else data[s.target] for s in signature.input_specs]
    by_name = {spec.arg.name: value for spec, value in zip(signature.input_specs, args, strict=True)}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        results = list(zip(signature.output_specs, map(cloned, walk.run(*args)), strict=True))
        for spec, result in results:
            if spec.kind == OutputKind.BUFFER_MUTATION:
                data[spec.target].copy_(result)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                by_name[spec.target].copy_(result)
    return [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]


def cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def identical(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, Tensor):
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


class Walk(torch.fx.Interpreter):
    def __init__(
        self, module: Any, jitter: Jitter | None = None, extreme: set[Any] | None = None, keep_values: bool = False
    ) -> None:
        super().__init__(module, garbage_collect_values=not keep_values)
        self.jitter, self.extreme, self.extra_traceback = jitter, extreme, False
        self._jittered: set[Any] = set()

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        if self.jitter:
            self._jitter_weights(node, self.jitter)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is torch.ops.higher_order.cond:
            return Walk(args[1] if args[0] else args[2], self.jitter, self.extreme).run(*args[3])
        if getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled":
            return Walk(args[1], self.jitter, self.extreme).run(*args[2:])
        result = self.jitter.call(node, args, kwargs) if self.jitter else node.target(*args, **kwargs)
        if self.extreme is not None and _is_extreme(result):
            self.extreme.add(node)
        return result

    def _jitter_weights(self, node: Any, jitter: Jitter) -> None:
        """Each as it is first read, so that no copy of all the weights is ever held."""
        for source in node.all_input_nodes:
            if source.op == "placeholder" and source not in self._jittered:
                self._jittered.add(source)
                value = self.env[source]
                moved = jitter.stored(value)
                # Inputs and buffers come jittered, and must stay the tensors that the caller reads back.
                self.env[source] = value if identical(value, moved) else moved


def _is_extreme(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel() or value.element_size() < 2:
        return False
    low, high = value.aminmax()
    return not (float(low) >= -FLOAT16_MAX and float(high) <= FLOAT16_MAX)

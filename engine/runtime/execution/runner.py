"""The base class for running a lowered program in Python, whether it is an edge program or a file."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from engine import torch_internals
from engine.backend.coreml import specs
from engine.numerics.interpreter.execution import ArithmeticOf, Inspector
from engine.runtime.execution.delegates import DelegateCall, LoadedDelegate, SavedDelegate


@dataclass(frozen=True)
class BufferValue:
    """A buffer that the program writes, or a Core ML state. A file need not name its buffers."""

    name: str | None
    value: Tensor
    in_coreml: bool = False


class Runner(abc.ABC):
    """Keeps buffers and state from call to call. Core ML is interpreted, and ops outside it run in torch."""

    # By method, and then by the key that the program refers to a delegate by: its module or its index.
    delegates: dict[str, dict[Any, SavedDelegate]]
    _keeps_constants = False

    def restart(self, wide: bool = False) -> Self:
        """Resets all buffers and state. With `wide`, the delegates do not round what they compute to float16."""
        self._loaded = {
            method: {key: LoadedDelegate(delegate, wide, self._keeps_constants) for key, delegate in own.items()}
            for method, own in self.delegates.items()
        }
        # The delegate calls that the latest method call made.
        self.delegate_calls: list[DelegateCall] = []
        # For each op and set of dtypes that ran outside Core ML: a node, and the arguments that it had.
        self.cpu_calls: dict[Any, tuple[Any, Any, Any]] = {}
        self._on_cpu: Callable[[Any, Any, Any], None] | None = None
        self._reset_buffers()
        return self

    def widened(self) -> Self:
        return copy.copy(self).restart(wide=True)

    def for_many_calls(self) -> Self:
        """A copy in its first state, which keeps its weights as float32. That takes memory, and saves much time."""
        other = copy.copy(self)
        other._keeps_constants = True
        return other.restart()

    def with_arithmetic(self, arithmetic: ArithmeticOf) -> Self:
        """A copy in its first state, whose delegates sum their products in another way."""
        other = copy.copy(self).restart()
        for loaded in (loaded for own in other._loaded.values() for loaded in own.values()):
            loaded.interpreter.arithmetic = arithmetic
        return other

    def __call__(self, method: str, inputs: list[Any]) -> list[Any]:
        """Returns the outputs. If the program writes to an input, its new value is left in `inputs`."""
        self.delegate_calls = []
        return self._run(method, inputs)

    def precision(self, methods: Iterable[str]) -> str:
        """The lowest precision that the delegates of these methods were compiled for."""
        delegates = (delegate for method in methods for delegate in self.delegates[method].values())
        return "fp16" if any(specs.precision_of(each.compile_specs) == "fp16" for each in delegates) else "fp32"

    def inspect(self, inspector: Inspector | None, on_cpu: Callable[[Any, Any, Any], None] | None = None) -> None:
        """In the calls that follow, shows `inspector` every MIL op, and `on_cpu` every other op with its arguments."""
        self._on_cpu = on_cpu
        for loaded in (loaded for own in self._loaded.values() for loaded in own.values()):
            loaded.interpreter.inspector = inspector

    def state_values(self, method: str) -> list[BufferValue]:
        """The current values of the method's mutable buffers and of its Core ML states."""
        states = (item for loaded in self._loaded[method].values() for item in loaded.interpreter.state.items())
        return [*self._buffers(method), *(BufferValue(name, value, True) for name, value in states)]

    def enumerated(self, method: str) -> dict[int, list[list[int]]]:
        """The enumerated shapes of each input that has them, by the input's position."""
        return {
            position: delegate.saved.enumerated[name]
            for delegate, positions in self._fed_inputs(method)
            for name, position in zip(delegate.saved.inputs, positions, strict=False)
            if position is not None and name in delegate.saved.enumerated
        }

    def memory_faults(self) -> list[str]:
        """What goes wrong under some loaders because of how memory is planned. Only a file has such a plan."""
        return []

    def note_cpu_call(self, node: Any, args: Any, kwargs: Any) -> None:
        if self._on_cpu:
            self._on_cpu(node.target, args, kwargs)
        leaves = torch_internals.tree_leaves((args, kwargs))
        kinds = [(getattr(leaf, "dtype", type(leaf)), getattr(leaf, "ndim", 0)) for leaf in leaves]
        if (key := (node.target, *kinds)) not in self.cpu_calls:
            own = torch_internals.tree_map(lambda a: a.clone() if isinstance(a, Tensor) else a, (args, kwargs))
            self.cpu_calls[key] = (node, *own)

    def call_coreml(self, method: str, key: Any, args: Sequence[Any]) -> list[Tensor]:
        return self._loaded[method][key](args, self.delegate_calls)

    @abc.abstractmethod
    def keeps_bfloat16(self, method: str) -> bool:
        """Whether any value but the method's inputs and outputs has that dtype."""

    @abc.abstractmethod
    def _run(self, method: str, inputs: list[Any]) -> list[Any]: ...

    @abc.abstractmethod
    def _reset_buffers(self) -> None: ...

    @abc.abstractmethod
    def _buffers(self, method: str) -> list[BufferValue]:
        """Copies of the mutable buffers that are outside Core ML."""

    @abc.abstractmethod
    def _fed_inputs(self, method: str) -> Iterator[tuple[SavedDelegate, list[int | None]]]:
        """Each delegate, and which of the method's inputs each of its arguments is."""

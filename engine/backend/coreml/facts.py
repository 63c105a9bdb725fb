"""Facts about the ops of a converted program."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

from engine.backend.coreml import internals
from engine.backend.coreml.weights.inventory import has_scales_by_block, palette_bits
from engine.errors import near_matches
from engine.graph.facts.declarations import Declared, fact
from engine.graph.facts.nodes import CALL_NAMES, TARGET_NAMES
from engine.graph.facts.tensors import TensorFacts
from engine.language.expressions.unknowns import Size
from engine.language.rules.versions import Environment
from engine.numerics.interpreter.execution import is_compressed


@functools.cache
def mil_ops() -> dict[str, dict[str, Any]]:
    """Returns each MIL op's parameters, merged over all opsets."""
    versions = {name: list(classes.values()) for name, classes in SSAOpRegistry.core_ops.items()}
    versions["coreml_update_state"] = [SSAOpRegistry.dialect_ops["coreml_update_state"]]
    return {
        name: {k: v for c in classes for k, v in c.input_spec.input_types.items()} for name, classes in versions.items()
    }


def resolve(name: str) -> frozenset[str]:
    if name.removeprefix("mil.") not in mil_ops():
        raise ValueError(f"unknown op {name!r}{near_matches(name, [f'mil.{op}' for op in mil_ops()])}")
    return frozenset([name])


def dtype_of(var: Any) -> str:
    """Returns the variable's dtype under torch's name for it."""
    return types.builtin_to_string(var.dtype).replace("fp", "float")


def is_constant(var: Any) -> bool:
    return var.op is not None and (var.op.op_type.startswith("constexpr_") or var.val is not None)


def data_of(var: Any) -> Any:
    if var.val is None or types.is_str(var.dtype):
        return None
    array = np.asarray(var.val)
    array = array.astype(types.nptype_from_builtin(var.dtype)) if array.dtype == object else array
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iu" else array.copy())


@dataclass(frozen=True)
class MilProgram:
    environment: Environment
    function: Any
    # The constants that the saved model keeps in its weight file.
    weight_file: Collection[str] = ()
    flexibility: str = "fixed"
    compute_units: str | None = None
    # The values assumed for dynamic input sizes in estimates.
    default_sizes: Mapping[Any, int] = field(default_factory=dict)
    # Whether to answer as if the model had been exported at those sizes.
    as_if_fixed: bool = False

    @functools.cached_property
    def folded(self) -> set[Any]:
        """Under `as_if_fixed`, the values that only sizes and constants go into, which would become constants."""
        found: set[Any] = set()
        for op in self.function.operations if self.as_if_fixed else ():
            varying = [var for var in op.get_flattened_inputs() if not is_constant(var)]
            from_sizes = bool(varying) and found.issuperset(varying)
            found.update(var for var in op.outputs if from_sizes or (varying and var.sym_val is not None))
        return found

    @functools.cached_property
    def decompressions(self) -> dict[Any, Any]:
        """The op that decompresses each weight, also for what is computed from that weight and constants alone."""
        found: dict[Any, Any] = {}
        for op in (op for op in self.function.operations if op.op_type != "const"):
            operands = op.get_flattened_inputs()
            sources = [op] if is_compressed(op) else [found[var] for var in operands if var in found]
            if sources and all(var in found or is_constant(var) for var in operands):
                found |= dict.fromkeys(op.outputs, sources[0])
        return found

    @functools.cached_property
    def states(self) -> int:
        return sum(types.is_state(var.sym_type) for var in self.function.inputs.values())

    @functools.cached_property
    def limits(self) -> dict[Any, float]:
        """The largest value of each dynamic size of an input, while the program is being converted."""
        ranges = internals.size_ranges(self.function)
        return {size.symbol: size.upper_bound for size in ranges if size.upper_bound > 0}


class MilValue(TensorFacts):
    kind = "mil value"

    def __init__(self, program: MilProgram, var: Any) -> None:
        self.program, self.var = program, var
        self._dtype = dtype_of(var)
        self._shape = [int(n) if isinstance(n, int | np.integer) else self._size(n) for n in var.shape]

    def _size(self, symbol: Any) -> Size | int:
        defaults = self.program.default_sizes  # A size that an op computes has a new symbol.
        example = defaults.get(symbol) or max(defaults.values(), default=1)
        if self.program.as_if_fixed:
            return example
        return Size(1, self.program.limits.get(symbol, math.inf), example, symbol)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MilValue) and other.var is self.var

    def __hash__(self) -> int:
        return id(self.var)

    def data(self) -> Any:
        return data_of(self.var)

    @fact("str")
    def name(self) -> str:
        """Its name in the program."""
        return self.var.name

    @fact("bool")
    def constant(self) -> bool:
        """Whether it is a stored value, compressed or not, or is computed only from stored values."""
        return is_constant(self.var) or self.var in self.program.folded

    @fact("bool")
    def known(self) -> bool:
        """Whether a pass can read its values: it is a constant, and not compressed."""
        return self.var.val is not None

    @fact("bool")
    def in_weight_file(self) -> bool:
        """Whether it is a constant saved in the weight file and not inline."""
        return self.var.name in self.program.weight_file

    @fact("bool")
    def scaled_by_block(self) -> bool:
        """Whether it is a weight of integers with a scale for each block, or a rearrangement of one."""
        return self.var in self.program.decompressions and has_scales_by_block(self.program.decompressions[self.var])

    @fact("number")
    def palette_bits(self) -> int:
        """For a weight with a palette, or a rearrangement of one: the bits of an index. Otherwise 0."""
        return palette_bits(self.program.decompressions[self.var]) if self.var in self.program.decompressions else 0

    @fact("bool")
    def is_output(self) -> bool:
        """Whether the program returns it."""
        return self.var in self.program.function.outputs

    @fact("mil op")
    def producer(self) -> MilOp | None:
        """The op that computes it, or None for an input."""
        return self.var.op and MilOp(self.program, self.var.op)

    @fact("list[mil op]")
    def users(self) -> list[MilOp]:
        """The ops that read it."""
        return [MilOp(self.program, op) for op in self.var.child_ops]


class MilOp(Declared):
    kind = "mil op"

    def __init__(self, program: MilProgram, operation: Any) -> None:
        self.program, self.operation = program, operation

    def __repr__(self) -> str:
        return (self.operation.outputs or [self.operation])[0].name

    def lookup(self, name: str) -> Any:
        if name in CALL_NAMES:
            return self if name == "node" else getattr(self, name)
        if name in TARGET_NAMES:
            return getattr(self.program.environment, name)
        return self.argument(name)

    @property
    def parameter_names(self) -> list[str]:
        return list(self.operation.input_spec.input_types)

    def argument(self, name: str) -> Any:
        return self._wrap(self.operation.inputs.get(name))

    def has_default(self, name: str) -> bool:
        return name not in self.operation.inputs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MilOp) and other.operation is self.operation

    def __hash__(self) -> int:
        return id(self.operation)

    def _wrap(self, var: Any) -> Any:
        if isinstance(var, list | tuple):
            return [self._wrap(item) for item in var]
        return var and (var.val if types.is_str(var.dtype) else MilValue(self.program, var))

    @fact("op")
    def op(self) -> str:
        """Such as `'mil.gather'`."""
        return f"mil.{self.operation.op_type}"

    @fact("str")
    def flexibility(self) -> str:
        """The model's input shapes: `'fixed'`, `'enumerated'` or `'range'`."""
        return self.program.flexibility

    @fact("str")
    def compute_units(self) -> str:
        """Where the saved model may run: `'all'`, `'cpu_and_ne'`, `'cpu_and_gpu'` or `'cpu_only'`."""
        return self.program.compute_units or "all"

    @fact("number")
    def states(self) -> int:
        """How many states the model has."""
        return self.program.states

    @fact("list[any]")
    def args(self) -> list[Any]:
        """Its arguments in the order of the op's definition, None where one is absent."""
        return [self._wrap(self.operation.inputs.get(name)) for name in self.operation.input_spec.input_types]

    @fact("list[mil value]")
    def inputs(self) -> list[MilValue]:
        """The tensors that it reads, constant attributes such as axes included."""
        tensors = (var for var in self.operation.get_flattened_inputs() if not types.is_list(var.sym_type))
        return [MilValue(self.program, var) for var in tensors if not types.is_str(var.dtype)]

    @fact("list[mil value]")
    def fixed_inputs(self) -> list[MilValue]:
        """Its operands for the parameters that MIL requires to be constant."""
        given = [self._wrap(var) for _, var in internals.constant_parameters(self.operation)]
        return [value for value in given if isinstance(value, MilValue)]

    @fact("mil value")
    def result(self) -> MilValue:
        """Its first result."""
        return self.results[0]

    @fact("list[mil value]")
    def results(self) -> list[MilValue]:
        """All its results."""
        return [MilValue(self.program, var) for var in self.operation.outputs if not types.is_list(var.sym_type)]


class WholeProgram(Declared):
    """The subject of a guard that has neither `ops` nor `match`."""

    def __init__(self, program: MilProgram) -> None:
        self.program = program

    def lookup(self, name: str) -> Any:
        return getattr(self.program.environment if name in TARGET_NAMES else self, name)

    @fact("list[mil value]")
    def inputs(self) -> list[MilValue]:
        """The program's inputs, without its state."""
        given = self.program.function.inputs.values()
        return [MilValue(self.program, var) for var in given if not types.is_state(var.sym_type)]

    @fact("list[mil value]")
    def outputs(self) -> list[MilValue]:
        """The program's outputs. A value may appear more than once."""
        return [MilValue(self.program, var) for var in self.program.function.outputs]

    @fact("list[mil value]")
    def may_be_empty(self) -> list[MilValue]:
        """The inputs that are declared with a dynamic size that starts at 0."""
        symbols = [size.symbol for size in internals.size_ranges(self.program.function) if size.lower_bound < 1]
        return [value for value in self.inputs if any(size in symbols for size in value.var.shape)]

    @fact("list[mil value]")
    def untyped_constants(self) -> list[MilValue]:
        """Values that were folded from partly symbolic ones, and are stored as Python objects without a dtype."""
        return [MilValue(self.program, var) for var in internals.untyped_constants(self.program.function)]

"""MIL passes of our own, which a rule can add by name. They run only where one does."""

from __future__ import annotations

from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals


@internals.register_pass(namespace="coreml_rules")
class distinct_outputs(internals.AbstractGraphPass):
    """Adds an identity op for each output that other passes have merged with an input or another output."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            taken, outputs = set(function.inputs.values()), []
            for position, variable in enumerate(function.outputs):
                if variable in taken:
                    with internals.building(function, like=variable.op):
                        variable = mb.identity(x=variable, name=f"{variable.name}_output_{position}")
                taken.add(variable)
                outputs.append(variable)
            function.set_outputs(outputs)


@internals.register_pass(namespace="coreml_rules")
class outputs_apart_from_state(internals.AbstractGraphPass):
    """Computes each output that is a copy of a state's new value as the maximum of that value and itself."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            written = {_before_copies(op.value) for op in function.operations if op.op_type == "coreml_update_state"}
            outputs = list(function.outputs)
            for position, variable in enumerate(outputs):
                if variable.op and _before_copies(variable) in written and not types.is_bool(variable.dtype):
                    name = variable.name
                    variable.name = variable.op.name = f"{name}_stored"
                    with internals.building(function, like=variable.op):
                        outputs[position] = mb.maximum(x=variable, y=variable, name=name)
            function.set_outputs(outputs)


def _before_copies(variable: Any) -> Any:
    while variable.op and variable.op.op_type in ("cast", "identity"):
        variable = variable.op.x
    return variable


@internals.register_pass(namespace="coreml_rules")
class distinct_names(internals.AbstractGraphPass):
    """Renames each output that has the same name as an input or another output."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            owners = {variable.name: variable for variable in function.inputs.values()}
            for position, variable in enumerate(function.outputs):
                if owners.setdefault(variable.name, variable) is not variable:
                    variable.name = f"{variable.name}_output_{position}"


@internals.register_pass(namespace="coreml_rules")
class type_constants(internals.AbstractGraphPass):
    """Converts each value that is stored as Python objects to its declared dtype."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            for variable in internals.untyped_constants(function):
                internals.give_dtype(variable)


@internals.register_pass(namespace="coreml_rules")
class sizes_from_one(internals.AbstractGraphPass):
    """Raises the lower bound and the default of each dynamic input size to at least 1."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            for size in internals.size_ranges(function):
                size.lower_bound, size.default = max(size.lower_bound, 1), max(size.default, 1)
            for shape in (given.shape for given in function.input_types):
                shape.default = tuple(max(size, 1) for size in shape.default)

"""MIL passes of our own, which a rule can add by name. They run only where one does."""

from __future__ import annotations

from typing import Any

from coremltools.converters.mil import Builder as mb

from engine.coreml import internals


@internals.register_pass(namespace="coreml_rules")
class distinct_outputs(internals.AbstractGraphPass):
    """Gives an op of its own to each output that the other passes have merged with an input or another output."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            taken, outputs = set(function.inputs.values()), []
            with internals.building(function):
                for position, variable in enumerate(function.outputs):
                    repeats = variable in taken
                    outputs.append(
                        mb.identity(x=variable, name=f"{variable.name}_output_{position}") if repeats else variable
                    )
                    taken.add(variable)
            function.set_outputs(outputs)

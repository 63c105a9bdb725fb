"""The model that a lowering is compared with.

A deep model in eager bfloat16 is only about 20 dB from its exact result, which would hide any smaller fault. So a
method that the lowering converted to float32 is compared with the same model in float32. Weights that
the lowering compressed have the file's values.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from engine.graph.evaluation.eager import widened
from engine.graph.program import weights_of
from engine.runtime.execution.edge import has_bfloat16_inside
from engine.runtime.execution.runner import Runner


class Reference:
    def __init__(self, programs: Mapping[str, Any], runner: Runner, stored: Mapping[int, Any] | None = None) -> None:
        """`stored` has the values to use for compressed weights, by the memory of the float ones."""
        self.programs = programs
        self.widened = {m for m, p in programs.items() if has_bfloat16_inside(p) and not runner.keeps_bfloat16(m)}
        self.weights = {method: weights_of(program) for method, program in programs.items()}
        for method, weights in self.weights.items() if stored else ():
            for name, weight in weights.items():
                if (
                    stored
                    and type(weight) in (Tensor, Parameter)
                    and (values := stored.get(weight.data_ptr())) is not None
                ):
                    weights[name] = values if method in self.widened else values.to(weight.dtype)
        # Methods may share a weight, and a tied one has two names. Each is widened once.
        copies: dict[Any, Any] = {}
        for weights in (self.weights[method] for method in self.widened):
            for name, weight in weights.items():
                if id(weight) not in copies:
                    copies[id(weight)] = widened(weight)
                weights[name] = copies[id(weight)]

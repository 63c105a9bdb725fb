"""An exported program as calls and values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from engine import hooks, torch_internals
from engine.graph import ops
from engine.graph.facts.constant_search import ConstantSearch, NumberTest
from engine.graph.facts.declarations import ContextRead
from engine.graph.facts.finite_masks import finite_masks
from engine.graph.facts.integer_bounds import integer_bounds
from engine.graph.facts.nodes import Call, Support, Value
from engine.language.expressions.unknowns import Size
from engine.language.expressions.vocabulary import FLOAT_DTYPES, INT_DTYPES
from engine.language.rules.versions import Environment

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
# How torch.export names the inputs of those kinds.
_STORED_PREFIXES = ("p_", "b_", "c_")


@dataclass(frozen=True)
class GraphSource:
    """An FX graph with what is known about its inputs. Several independent Graphs can be built from it."""

    fx_graph: torch.fx.Graph
    environment: Environment
    support: Support
    signature: Any = None
    weights: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, program: Any, environment: Environment, support: Support, real: Any = None) -> GraphSource:
        """`real` has the weights, if `program` is a copy without them."""
        weights = {**program.constants, **(real or program).state_dict}
        return cls(program.graph, environment, support, program.graph_signature, weights)


class Graph:
    def __init__(
        self, source: GraphSource, constants: Container[Value] | None = None, sizes_cross_edges: bool = False
    ) -> None:
        """`constants` holds the constant-folded values, which depend on the plan.

        By default, all that could be folded.
        """
        self.environment, self.support = source.environment, source.support
        self.sizes_cross_edges = sizes_cross_edges
        # While ExecuTorch's own kernels are repaired: the FX nodes that are forecast to run outside Core ML.
        self.outside: Container[Any] = ()
        self.call_at: dict[Any, Call] = {}
        self.values: dict[Any, Value] = {}
        self.inputs: list[Value] = []
        # For each buffer that the model writes, its new value.
        self.writes: dict[Value, Value] = {}
        # While a rule is evaluated for reuse: what it has read beyond its call's signature.
        self.context_log: dict[ContextRead, None] | None = None
        self._forms: dict[Any, str] = {}
        self._from_integers: dict[tuple[str, ...], set[Value]] = {}
        self._searches = functools.cache(ConstantSearch)
        # For a call with several results, the value of each.
        self._unpacked: dict[Any, dict[int, Value]] = {}
        self._add(source.fx_graph, "")
        self._assign_roles(source.fx_graph, source.signature, source.weights)
        self.new_states = set(self.writes.values())
        self.constants: Container[Value] = self._from_weights_alone() if constants is None else constants

    @functools.cached_property
    def calls(self) -> list[Call]:
        return self._in_order()

    def _in_order(self) -> list[Call]:
        return list(self.call_at.values())

    def forget_analyses(self) -> None:
        """After an edit, those of the whole graph are made again when they are next needed."""
        self._from_integers.clear()
        self._searches.cache_clear()
        for name in ("calls", "expressions", "integer_bounds", "finite_masks"):
            vars(self).pop(name, None)

    def _from_weights_alone(self) -> set[Value]:
        found = {value for value in self.inputs if value.role == "weight"}
        for call in self.calls:
            if call.can_fold and found.issuperset(call.reads):
                found.update(call.makes)
        return found

    def _add(self, fx_graph: torch.fx.Graph, branch: str) -> None:
        for fx in fx_graph.nodes:
            self._add_node(fx, branch)

    def _add_node(self, fx: Any, branch: str) -> None:
        meta = fx.meta.get("val")
        if fx.op == "placeholder":
            value = self.values[fx] = Value(self, fx, meta)
            value.role = "input"
            if not branch:
                self.inputs.append(value)
        elif fx.op == "get_attr":
            body = operator.attrgetter(fx.target)(fx.graph.owning_module)
            if isinstance(body, torch.fx.GraphModule):
                self._add(body.graph, f"{branch}.{fx.target}".lstrip("."))
            elif isinstance(body, torch.Tensor):
                self.values[fx] = Value(self, fx, body)
        elif fx.target is operator.getitem and fx.args[1] in self._unpacked.get(fx.args[0], ()):
            value = self.values[fx] = self._unpacked[fx.args[0]][fx.args[1]]
            assert value.made_by is not None
            value.fx = fx
            value.made_by.getitems.append(fx)
        elif fx.op != "output":
            call = self._add_call(fx, branch)
            if isinstance(meta, list | tuple):
                self._unpacked[fx] = {i: Value(self, fx, item, call) for i, item in enumerate(meta)}
                call.makes = list(self._unpacked[fx].values())
            elif meta is not None or fx.users:
                call.makes = [self.values.setdefault(fx, Value(self, fx, meta, call))]

    def _add_call(self, fx: Any, branch: str) -> Call:
        call = Call(self, fx, len(self.call_at), branch)
        self.call_at[fx] = call
        for value in call.reads:
            value.readers.append(call)
        return call

    def interned(self, form: Any) -> str:
        """Returns one shared string for all equal forms. Unlike a tuple, a string caches its hash."""
        return self._forms.get(form) or self._forms.setdefault(form, repr(form))

    def _assign_roles(self, fx_graph: torch.fx.Graph, signature: Any, weights: Mapping[str, Any]) -> None:
        returned = [self.values.get(fx) for fx in fx_graph.output_node().all_input_nodes]
        if signature is None:
            for value in self.inputs:
                value.role = "weight" if value.fx.name.startswith(_STORED_PREFIXES) else "input"
        else:
            buffers = {}
            for spec, value in zip(signature.input_specs, self.inputs, strict=True):
                if spec.kind in _STORED:
                    data = weights.get(spec.target)
                    value.shared = hooks.SHARED_BUFFER in value.fx.meta.get("custom", {})
                    value.role, value.label = "input" if value.shared else "weight", spec.target
                    value.stored = None if data is None or torch_internals.is_fake(data) else data.detach()
                    buffers[spec.target] = value
                elif size := value.fx.meta.get("custom", {}).get(hooks.LARGE_INPUT):
                    value.large_magnitudes = [float(size)]
                elif size := value.fx.meta.get("custom", {}).get(hooks.INTEGER_INPUT):
                    value.sampled_magnitude = float(size)
            returned = []
            for spec, fx in zip(signature.output_specs, fx_graph.output_node().args[0], strict=True):
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    buffers[spec.target].role = "state"
                    self.writes[buffers[spec.target]] = self.values[fx]
                else:
                    returned.append(self.values.get(fx))
        for output in filter(None, returned):
            output.returned = True

    @functools.cached_property
    def is_dynamic(self) -> bool:
        return any(v.is_size or any(isinstance(size, Size) for size in v.shape) for v in self.values.values())

    @functools.cached_property
    def expressions(self) -> dict[Value, int]:
        numbers = {value: number for number, value in enumerate(self.values.values()) if value.made_by is None}
        known: dict[Any, int] = {}
        for call in self.calls:
            key = call.target_name, call.arguments, *[numbers[value] for value in call.reads]
            for position, value in enumerate(call.makes):
                numbers[value] = known.setdefault((position, key), -1 - len(known))
        return numbers

    def from_integers(self, through: tuple[str, ...]) -> set[Value]:
        """Returns the floats that these ops compute only from constants and run-time integers."""
        if through not in self._from_integers:
            stored, found = self._from_weights_alone(), set[Value]()
            passing = {op for name in through for op in ops.resolve(name)}
            for call in (call for call in self.calls if call.target_name in passing):
                computed = [value for value in call.reads if value not in stored]
                if computed and all(value in found or value.dtype in INT_DTYPES for value in computed):
                    found.update(value for value in call.makes if value.dtype in FLOAT_DTYPES)
            self._from_integers[through] = found
        return self._from_integers[through]

    def is_from_constant(self, value: Value, test: NumberTest, number: float, through: tuple[str, ...]) -> bool:
        return self._searches(test, number, through)(value)

    @functools.cached_property
    def finite_masks(self) -> set[Value]:
        return finite_masks(self.calls)

    @functools.cached_property
    def integer_bounds(self) -> dict[Value, float]:
        return integer_bounds(self.calls, self.writes, self._from_weights_alone())

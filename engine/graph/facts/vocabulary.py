"""What a rule on torch's graph may name in its conditions and its patterns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

from engine.graph import ops
from engine.graph.facts.edges import Buffer, Crossing, Partition
from engine.graph.facts.functions import CALL_FUNCTIONS, GRAPH_FUNCTIONS
from engine.graph.facts.nodes import CALL_NAMES, GRAPH_NAMES, TARGET_NAMES, Call, Value
from engine.graph.facts.shape_functions import SHAPE_FUNCTIONS
from engine.graph.facts.tensors import Number
from engine.language.expressions.functions import FUNCTIONS
from engine.language.expressions.vocabulary import Entry, Vocabulary, common_kind
from engine.language.patterns.parser import Dialect
from engine.language.rules.format import Scope

SUBJECT_NAMES = {"boundary": Crossing.facts, "partition": Partition.facts, "state": Buffer.facts}
GRAPH_OBJECTS = {"value": Value.facts, "node": Call.facts}
_OPERATORS = {"+": ["aten.add"], "-": ["aten.sub"], "*": ["aten.mul"], "**": ["aten.pow"]} | {
    "/": ["aten.div.Tensor", "aten.div.Scalar", "aten.true_divide"]
}


def graph_dialect(resolve: Callable[[str], Collection[str]]) -> Dialect:
    return Dialect(resolve, lambda op: [parameter.name for parameter in ops.parameters(op)], _OPERATORS)


def graph_vocabulary(scope: Scope, op_names: Collection[str], check_op: Callable[[str], str | None]) -> Vocabulary:
    names = _arguments(op_names) | CALL_NAMES | GRAPH_NAMES if scope == "node" else SUBJECT_NAMES[scope]
    functions = FUNCTIONS | (CALL_FUNCTIONS if scope == "node" else {}) | GRAPH_FUNCTIONS | SHAPE_FUNCTIONS
    return Vocabulary(names | TARGET_NAMES, functions, GRAPH_OBJECTS, check_op=check_op, wrap_number=Number)


def _arguments(op_names: Collection[str]) -> dict[str, Entry]:
    """An argument that only some of a rule's ops have is None for the others."""
    kinds = defaultdict(list)
    for op in op_names:
        for parameter in ops.parameters(op):
            kinds[parameter.name].append(parameter.kind)
    return {name: Entry(common_kind(found)) for name, found in kinds.items()}

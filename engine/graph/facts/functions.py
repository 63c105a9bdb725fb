"""The functions of a condition that look at the graph."""

from __future__ import annotations

import math
from typing import Any

from engine.errors import near_matches
from engine.graph.facts.constant_search import NumberTest, contains, reaches
from engine.graph.facts.finite_masks import AS_INFINITE
from engine.graph.facts.nodes import Value
from engine.language.expressions.frame import Frame
from engine.language.expressions.unknowns import UNKNOWN
from engine.language.expressions.vocabulary import Facts, Function


def _origin(frame: Frame, value: Any, through: list[str]) -> Any:
    while (producer := getattr(value, "producer", None)) is not None and producer.op in through:
        frame.spend(1)
        computed = [
            source for source in producer.inputs if not source.constant and not getattr(source, "is_size", False)
        ]
        if len(computed) != 1:
            break
        value = computed[0]
    return value


def _upstream(frame: Frame, value: Any, through: list[str]) -> list[Any]:
    reached: dict[Any, bool] = {}
    pending = [value]
    while pending:
        frame.spend(1)
        producer = getattr(pending.pop(), "producer", None)
        if producer is not None and producer not in reached:
            reached[producer] = producer.op in through
            pending += [source for source in producer.inputs if not source.constant] if reached[producer] else []
    return [node for node, passed in reached.items() if not passed]


def _holds(frame: Frame, value: Any, number: float, through: list[str], test: NumberTest = contains) -> bool:
    # The graph remembers its answers. This walk is left with MIL, and with a constant whose folded value is at hand.
    if isinstance(value, Value) and (not value.constant or value.folded is None):
        return value.is_from_constant(test, number, tuple(through))
    found: list[Any] = [value] if isinstance(value, Facts) else []
    seen = set(found)
    for source in found:
        frame.spend(1)
        if source.constant:
            if (data := source.data()) is not None and test(data, number):
                return True
        elif source.producer is not None and source.producer.op in through:
            found += [each for each in source.producer.inputs if each not in seen]
            seen.update(source.producer.inputs)
    return False


def _is_extreme(value: Any) -> bool:
    if getattr(value, "constant", False) and value.dtype == "float32":
        value = value.peak
    return isinstance(value, float) and AS_INFINITE <= abs(value) < math.inf


def _has_row_of(value: Any, number: float) -> Any:
    data = value.data() if value.constant else None
    return UNKNOWN if data is None else bool((data == number).all(-1).any())


def _from_integers(value: Any, through: list[str]) -> bool:
    return value.is_from_integers(tuple(through))


def _downstream(frame: Frame, node: Any, through: list[str]) -> list[Any]:
    found, seen = [node], {node}
    for reached in found:
        frame.spend(1)
        users = [user for result in reached.results for user in result.users] if reached.op in through else []
        found += [user for user in dict.fromkeys(users) if user not in seen]
        seen.update(users)
    return found


def _argument(node: Any, name: str) -> Any:
    if name not in node.parameter_names:
        raise KeyError(f"{node.op} has no argument {name!r}{near_matches(name, node.parameter_names)}")
    return node.argument(name)


GRAPH_FUNCTIONS = {
    "downstream": Function(
        _downstream,
        "list[any]",
        "downstream(node, ops)",
        "The node, and all nodes that its results reach on paths through `ops`.",
        takes_frame=True,
    ),
    "upstream": Function(
        _upstream,
        "list[any]",
        "upstream(value, ops)",
        "The first producer that is not one of `ops`, on every path back from the value.",
        takes_frame=True,
    ),
    "holds": Function(
        _holds,
        "bool",
        "holds(value, number, ops)",
        "Whether the value is a constant that contains this number, or is computed from one through `ops`.",
        takes_frame=True,
    ),
    "holds_beyond": Function(
        lambda frame, value, limit, through: _holds(frame, value, limit, through, reaches),
        "bool",
        "holds_beyond(value, limit, ops)",
        "Whether the value is computed through `ops` from a finite constant of at least this magnitude.",
        takes_frame=True,
    ),
    "is_extreme": Function(
        _is_extreme,
        "bool",
        "is_extreme(value)",
        "Whether it is a number, or a float32 constant, with a finite magnitude of 1e38 or more.",
    ),
    "has_row_of": Function(
        _has_row_of,
        "bool",
        "has_row_of(value, number)",
        "Whether a constant has only this number in some row along its last axis. Unknown for any other value.",
    ),
    "argument": Function(_argument, "any", "argument(node, 'name')", "An argument of any node, such as a producer."),
    "origin": Function(
        _origin,
        "any",
        "origin(value, ops)",
        "The value that this one comes from, looking back through any of `ops` that reads one computed tensor.",
        takes_frame=True,
    ),
}
CALL_FUNCTIONS = {
    "from_integers": Function(
        _from_integers,
        "bool",
        "from_integers(value, ops)",
        "Whether it is a float that `ops` compute only from constants and run-time integers.",
    ),
    "converted_by_rule": Function(
        lambda frame: frame.rules.builds(frame.subject.lookup("node")),
        "bool",
        "converted_by_rule()",
        "In a condition: whether a rule's `convert` builds the call without coremltools' converter.",
        takes_frame=True,
    ),
    "runs_outside": Function(
        lambda frame: frame.subject.fx in frame.subject.graph.outside,
        "bool",
        "runs_outside()",
        "In the `when` of a rule with a `replace`: whether the op is left to ExecuTorch's own kernel, as in a branch.",
        takes_frame=True,
    ),
    "written": Function(
        lambda frame, name: name in frame.subject.written,
        "bool",
        "written('name')",
        "Whether the call passes an argument explicitly. Export drops trailing arguments that have their default.",
        takes_frame=True,
        names_arguments=True,
    ),
    "used": Function(
        lambda frame, position: frame.subject.is_used(position),
        "bool",
        "used(i)",
        "Whether result `i` of the call is read or returned.",
        takes_frame=True,
    ),
}

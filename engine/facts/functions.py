"""The functions of a condition that look at the graph."""

from __future__ import annotations

from typing import Any

from engine.conditions.frame import Frame
from engine.conditions.vocabulary import Function
from engine.errors import near_matches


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


def _holds(frame: Frame, value: Any, number: float, through: list[str]) -> bool:
    found, seen = [value], {value}
    for reached in found:
        frame.spend(1)
        if reached.constant:
            if (data := reached.data()) is not None and bool((data == number).any()):
                return True
        elif reached.producer is not None and reached.producer.op in through:
            found += [source for source in reached.producer.inputs if source not in seen]
            seen.update(reached.producer.inputs)
    return False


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

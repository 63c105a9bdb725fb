"""The functions of a condition that look at the graph."""

from __future__ import annotations

from typing import Any

from engine.conditions.frame import Frame
from engine.conditions.vocabulary import Function


def _origin(frame: Frame, value: Any, through: list[str]) -> Any:
    while (producer := getattr(value, "producer", None)) is not None and producer.op in through:
        frame.spend(1)
        computed = [source for source in producer.inputs if not source.constant and not source.is_size]
        if len(computed) != 1:
            break
        value = computed[0]
    return value


GRAPH_FUNCTIONS = {
    "origin": Function(
        _origin,
        "value",
        "origin(value, ops)",
        "The value that this one comes from, looking back through any of `ops` that reads one computed tensor.",
        takes_frame=True,
    ),
}
CALL_FUNCTIONS = {
    "written": Function(
        lambda frame, name: name in frame.subject.written,
        "bool",
        "written('name')",
        "Whether the call writes an argument out. Export drops trailing arguments that have their default.",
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

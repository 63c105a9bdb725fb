"""How a class declares its facts. The docstring of each becomes its line in the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from engine.language.expressions.vocabulary import Entry, Facts


def fact(kind: str) -> Callable[[Callable[[Any], Any]], Any]:
    """Declares a fact that depends only on a call's signature, so calls with equal signatures share one verdict."""

    def declare(read: Callable[[Any], Any]) -> Any:
        read.fact_kind = kind  # type: ignore[attr-defined]
        return property(read)

    return declare


# A logged read: the call or value, the fact's function, and its arguments. The function is None if the answer is unique
# to that place in the graph.
ContextRead = tuple[Any, Callable[..., Any] | None, tuple[Any, ...]]


def note_read(subject: Any, read: Callable[..., Any] | None, *args: Any) -> None:
    """Logs that something was read which may differ between calls with one signature."""
    if (log := subject.graph.context_log) is not None:
        log[subject, read, args] = None


def context_fact(kind: str, unique: bool = False) -> Callable[[Callable[[Any], Any]], Any]:
    """Declares a fact that may differ between calls with one signature. A `unique` one, such as a name, always does."""

    def declare(read: Callable[[Any], Any]) -> Any:
        @functools.wraps(read)
        def noted(self: Any) -> Any:
            note_read(self, None if unique else read)
            return read(self)

        return fact(kind)(noted)

    return declare


class Declared(Facts):
    def __init_subclass__(cls) -> None:
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        readers: dict[str, Any] = {name: m.fget for name, m in members.items() if isinstance(m, property)}
        cls.facts = {
            name: Entry(r.fact_kind, r.__doc__ or "") for name, r in readers.items() if hasattr(r, "fact_kind")
        }

    def lookup(self, name: str) -> Any:
        """Resolves a bare name in a rule to the fact of that name."""
        return getattr(self, name)

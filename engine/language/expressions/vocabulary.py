"""What an expression may name, and the kinds by which it is checked when it loads.

A kind is "bool", "number", "str", "dtype", "op", "any", "list[<kind>]", or the `kind` of a Facts class.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
INT_DTYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
COMPLEX_DTYPES = ("complex32", "complex64", "complex128")
DTYPES = ("bool", *INT_DTYPES, *FLOAT_DTYPES, *COMPLEX_DTYPES)
# How the reference writes these kinds of parameter.
_SPELLINGS: dict[Any, str] = {
    inspect.Parameter.VAR_POSITIONAL: "first, ...",
    inspect.Parameter.KEYWORD_ONLY: "{}=...",
    inspect.Parameter.VAR_KEYWORD: "name=value",
}


@dataclass(frozen=True)
class Entry:
    """The kind and documentation of a name or a fact."""

    kind: str
    doc: str = ""


@dataclass(frozen=True)
class Function:
    run: Callable[..., Any]
    kind: str
    signature: str
    doc: str
    # Called with the evaluation's Frame first, to reach the subject or to count steps.
    takes_frame: bool = False
    # Called even when an argument is unknown; otherwise the result is unknown too.
    takes_unknown: bool = False
    # Its string or keyword arguments name arguments of the op.
    names_arguments: bool = False
    # The parameters that a call gives by name.
    keywords: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Callable[..., Any], kind: str = "any", implicit: str = "frame") -> Function:
        """Describes a Python function by its signature and its docstring.

        A call leaves out the parameter `implicit`, and names those that are keyword-only. Any `**keywords` stand for
        arguments of the op.
        """
        declared = inspect.signature(run).parameters
        parameters = [parameter for parameter in declared.values() if parameter.name != implicit]
        return cls(
            run,
            kind,
            f"{run.__name__}({', '.join(_SPELLINGS.get(p.kind, '{}').format(p.name) for p in parameters)})",
            " ".join((run.__doc__ or "").split()),
            takes_frame=implicit in declared,
            names_arguments=any(p.kind is p.VAR_KEYWORD for p in parameters),
            keywords=tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
        )


def by_name(*functions: Callable[..., Any], kind: str = "any") -> dict[str, Function]:
    return {run.__name__: Function.of(run, kind) for run in functions}


class Facts:
    """Something that an expression can ask about. Only the names in `facts` can be reached."""

    kind: ClassVar[str]
    facts: ClassVar[dict[str, Entry]]


class Subject(Protocol):
    """What an expression is evaluated against."""

    def lookup(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Namespace:
    """Ops that can be called as `mil.add(...)` or `aten.add(...)`."""

    members: Callable[[], Collection[str]]
    # Takes the evaluation's Frame, the member's name, and its arguments.
    call: Callable[[Any, str, list[Any], dict[str, Any]], Any]
    # The keywords that a member takes, where they are known.
    keywords: Callable[[str], Collection[str]] | None = None


@dataclass(frozen=True)
class Vocabulary:
    names: Mapping[str, Entry]
    functions: Mapping[str, Function]
    objects: Mapping[str, Mapping[str, Entry]] = field(default_factory=dict)
    namespaces: Mapping[str, Namespace] = field(default_factory=dict)
    # Returns an error message for an invalid op name, or None.
    check_op: Callable[[str], str | None] = lambda name: None
    # Lets a plain number answer the facts of a tensor, since export passes numbers for tensors.
    wrap_number: Callable[[Any], Facts] | None = None
    # For a check that runs before the libraries load: whether calls, and facts, beyond those above may exist.
    lacks_calls: bool = False
    lacks_facts: bool = False


def item_kind(kind: str) -> str:
    return kind[5:-1] if kind.startswith("list[") else "any"


def common_kind(kinds: Collection[str]) -> str:
    distinct = set(kinds)
    return distinct.pop() if len(distinct) == 1 else "any"

"""The errors that users see. Each names its cause, and the command line prints it as it is."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class EngineError(ValueError):
    """Bad usage or input."""


class RuleError(EngineError):
    """A rule file that cannot be used."""

    def __init__(self, where: Location | str, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"


class LimitError(RuleError):
    """A rule file that goes past a stated limit."""


class LoweringError(RuntimeError):
    """The model cannot be lowered as asked."""


def near_matches(name: str, choices: Iterable[str]) -> str:
    """The end of a message about a mistyped name, or nothing when no choice is close."""
    by_lowercase = {choice.lower(): choice for choice in sorted(choices)}
    close = difflib.get_close_matches(name[:200].lower(), by_lowercase, n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(repr(by_lowercase[choice]) for choice in close)}?" if close else ""


def first_line(error: BaseException, width: int = 300) -> str:
    """A library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    cut = "..." if lines and len(lines[0]) > width else ""
    return f"{type(error).__name__}: {lines[0][:width]}{cut}" if lines else type(error).__name__

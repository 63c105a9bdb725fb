"""The errors that users see. Each names its cause, and the command line prints it as it is."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class EngineError(ValueError):
    """Any error of ours. As itself, bad usage or input."""


class RuleError(EngineError):
    """A rule file that cannot be used."""

    def __init__(self, where: Location | str, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"


class LimitError(RuleError):
    """A rule file that goes past a stated limit."""


class LoweringError(EngineError, RuntimeError):
    """The model cannot be lowered as asked."""


class LibraryError(LoweringError):
    """An installed library does not work as the releases that we know do."""

    def __str__(self) -> str:
        from importlib.metadata import version  # Slow to import, and every command loads this module.

        installed = ", ".join(f"{name} {version(name)}" for name in ("coremltools", "executorch", "torch"))
        return (
            f"coreml-rules does not work with the installed libraries ({installed}): {self.args[0]}. "
            "Upgrade coreml-rules, or install coremltools 9.0 with ExecuTorch 1.5.1 or 1.6."
        )


@contextlib.contextmanager
def private_names() -> Iterator[None]:
    """Around imports of names that a library may move in any release."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise LibraryError(first_line(error)) from error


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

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
    """The base class of our errors. Raised directly for bad usage or input."""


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


class RuntimeFailure(EngineError, RuntimeError):
    """ExecuTorch's runtime, or a delegate in it, failed to load or to run a method."""


class LibraryError(LoweringError):
    """An installed library behaves differently from the supported releases."""

    def __str__(self) -> str:
        from importlib.metadata import version  # Slow to import, and every command loads this module.

        installed = ", ".join(f"{name} {version(name)}" for name in ("coremltools", "executorch", "torch"))
        return (
            f"coreml-rules does not work with the installed libraries ({installed}): {self.args[0]}. "
            "Upgrade coreml-rules, or install coremltools 9.0 with ExecuTorch 1.5.1 or 1.6."
        )


@contextlib.contextmanager
def private_names() -> Iterator[None]:
    """Turns a failed import of a library's private name into a LibraryError."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise LibraryError(first_line(error)) from error


def near_matches(name: str, choices: Iterable[str]) -> str:
    """Returns a "did you mean" suffix for a mistyped name, or "" if no choice is close."""
    by_lowercase = {choice.lower(): choice for choice in sorted(choices)}
    close = difflib.get_close_matches(name[:200].lower(), by_lowercase, n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(repr(by_lowercase[choice]) for choice in close)}?" if close else ""


def first_line(error: BaseException, width: int = 300) -> str:
    """Returns an exception's type and first line, shortened for quoting."""
    lines = str(error).strip().splitlines()
    cut = "..." if lines and len(lines[0]) > width else ""
    return f"{type(error).__name__}: {lines[0][:width]}{cut}" if lines else type(error).__name__

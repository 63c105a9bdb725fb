"""Parses expressions, and the `{...}` fields of a reason, into syntax trees."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from engine import limits
from engine.errors import LimitError, Location, RuleError

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


@dataclass(frozen=True)
class Source:
    """A fragment of a rule file that can map an offset to its line and column."""

    text: str
    locate: Callable[[int], Location]

    @classmethod
    def loose(cls, text: str) -> Source:
        return cls(text, lambda offset: Location("<expression>", 1, offset + 1))

    def part(self, start: int, stop: int) -> Source:
        return Source(self.text[start:stop], lambda offset: self.locate(start + offset))

    def at(self, node: ast.AST, end: bool = False) -> Location:
        """Returns where an AST node starts. With `end`, returns where an attribute's last name starts."""
        encoded_offset = node.end_col_offset if end else node.col_offset  # type: ignore[attr-defined]
        offset = len(self.text.encode()[: encoded_offset - 1].decode(errors="ignore"))
        return self.locate(offset - len(node.attr) if end and isinstance(node, ast.Attribute) else offset)


def parse(source: Source) -> ast.expr:
    if len(source.text) > limits.EXPRESSION_CHARACTERS:
        raise LimitError(source.locate(0), f"an expression may have {limits.EXPRESSION_CHARACTERS:,} characters")
    if not source.text.strip():
        raise RuleError(source.locate(0), "the expression is empty")
    too_deep = LimitError(source.locate(0), f"an expression may nest {limits.EXPRESSION_DEPTH} deep")
    try:
        # One line in brackets, so that an expression may be indented and wrapped freely.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("(" + re.sub(r"[\r\n]", " ", source.text) + ")", mode="eval").body
    except SyntaxError as error:
        raise RuleError(source.locate(max((error.offset or 2) - 2, 0)), f"bad expression: {error.msg}") from None
    except ValueError as error:
        raise RuleError(source.locate(0), f"bad expression: {error}") from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    level: list[ast.AST] = [tree]
    for _ in range(limits.EXPRESSION_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    raise too_deep


def split_template(source: Source) -> Iterator[str | Source]:
    """Yields literal text and expressions alternately. `{{` and `}}` are literal braces."""
    done = 0
    for match in _FIELD.finditer(source.text):
        yield source.text[done : match.start()]
        done = match.end()
        if match.group(1) is not None:
            yield source.part(*match.span(1))
        elif len(match.group()) == 2:
            yield match.group()[0]
        else:
            raise RuleError(source.locate(match.start()), "a lone brace; write {{ or }} for a literal one")
    yield source.text[done:]

"""Chips and OS versions, as people write them, and the ranges of them that a rule is for."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from engine.errors import EngineError, near_matches
from engine.language.rules.chips import CHIPS, PRODUCTS

_FAMILIES = "".join(sorted({chip[0] for chip in CHIPS}))
_CHIP = re.compile(rf"(?<![a-z0-9])([{_FAMILIES}]\d{{1,2}})(?:[xz]|pro|max|ultra)?(?![a-z0-9])", re.IGNORECASE)
_BOUND = re.compile(r"\s*(<=|>=|==|!=|<|>|)\s*(.*?)\s*", re.DOTALL)
_OS = re.compile(r"(ios|ipados|macos|)[ _-]?(\d{1,2})((?:\.\d{1,2}){0,2})", re.IGNORECASE)
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
# Until both became 26, macOS was three numbers behind the iOS of its year.
_LAST_OLD_MACOS, _MACOS_LAG = 15, 3
_OLDEST_OS = 15


@dataclass(frozen=True)
class Device:
    """The device that a prediction is for. No chip means the oldest, and no OS means any that runs the model."""

    chip: str | None = None
    os: str | None = None

    @classmethod
    def named(cls, chip: str | None, os: str | None) -> Device:
        try:
            return cls(None if chip is None else parse_chip(chip), None if os is None else parse_os(os))
        except ValueError as error:
            raise EngineError(str(error)) from None

    def within(self, chips: str | None, systems: str | None, target: int) -> bool:
        return _has_chip(chips, self.chip or CHIPS[0]) and _has_os(systems, self.os, target)


OLDEST = Device()


def _normalized(name: str) -> str:
    """Normalizes a product name, so that 'iPhone SE (3rd generation)' equals 'iphone-se-3'."""
    return re.sub(r"(?<=\d)(?:st|nd|rd|th)\W*gen(?:eration)?|^\W*apple|[\W_]", "", name.lower())


def parse_chip(written: object) -> str:
    """Returns the chip for a chip's name, a product, or a name that contains a chip, such as 'MacBook Air (M2)'."""
    text = str(written)
    if chip := next((chip for product, chip in PRODUCTS.items() if _normalized(product) == _normalized(text)), None):
        return chip
    named = {name.upper() for name in _CHIP.findall(text)}
    if len(named) == 1 and named <= set(CHIPS):
        return named.pop()
    hint = near_matches(text, PRODUCTS) or f"; name one of {', '.join(CHIPS)}, or a product such as 'iPhone 15 Pro'"
    raise ValueError(f"unknown chip {text[:80]!r}{hint}")


def parse_os(written: object) -> str:
    """Returns the version in iOS numbering."""
    if match := _OS.fullmatch(str(written).strip()):
        major = int(match[2])
        major += _MACOS_LAG * (match[1].lower() == "macos" and major <= _LAST_OLD_MACOS)
        if major >= _OLDEST_OS:
            return f"{major}{match[3]}"
    raise ValueError(f"unknown OS {str(written)[:80]!r}; write a version from iOS 15 on, such as 18.1 or 'macOS 15'")


def _bounds(written: object) -> list[tuple[str, str]]:
    matches = (_BOUND.fullmatch(part) for part in str(written).split(","))
    return [(match[1] or "==", match[2]) for match in matches if match]


def normalize_chip_range(written: object) -> str:
    text = ",".join(sign + parse_chip(name) for sign, name in _bounds(written))
    if not any(_has_chip(text, chip) for chip in CHIPS):
        raise ValueError(f"no chip is in {str(written)!r}; all its parts must hold, as in '>=A14,<M4'")
    return text


def normalize_os_range(written: object) -> str:
    """Normalizes a range of OS versions. A version includes its updates, so 18 covers 18.4."""
    return ",".join(sign + parse_os(name.removesuffix(".*")) for sign, name in _bounds(written))


@functools.cache
def _has_chip(allowed: str | None, chip: str) -> bool:
    bounds = _bounds(allowed) if allowed else []
    return all(_COMPARISONS[sign](CHIPS.index(chip), CHIPS.index(name)) for sign, name in bounds)


@functools.cache
def _has_os(allowed: str | None, os: str | None, target: int) -> bool:
    bounds = [(sign, _numbers(name)) for sign, name in _bounds(allowed)] if allowed else []
    # If any version from the target on is in the range, then so is the target, a bound, or the one after a bound.
    edges = [(target,), *(edge for _, n in bounds for edge in (n, (*n[:-1], n[-1] + 1)) if edge >= (target,))]
    return any(
        all(_COMPARISONS[sign]((*version, 0, 0)[: len(bound)], bound) for sign, bound in bounds)
        for version in ([_numbers(os)] if os else edges)
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def describe_chips(chips: Collection[str]) -> str:
    """Formats a set of chips as ranges, such as 'M4 and later'."""
    runs: list[list[str]] = []
    for earlier, chip in zip((None, *CHIPS), CHIPS, strict=False):
        if chip in chips:
            runs += [[]] * (earlier not in chips)
            runs[-1].append(chip)
    return ", ".join(
        ", ".join(run) if len(run) < 3 else f"{run[0]} and later" if run[-1] == CHIPS[-1] else f"{run[0]} to {run[-1]}"
        for run in runs
    )

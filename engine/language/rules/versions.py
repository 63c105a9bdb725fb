"""Deployment targets and version ranges, as people write them."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from engine.language.rules.devices import OLDEST, Device

TARGETS = (15, 16, 17, 18, 26)
_NEWEST_AT_FORMAT_1 = {"coremltools": "9.0", "executorch": "1.6"}
_IOS = re.compile(r"ios[ _-]?", re.IGNORECASE)


@dataclass(frozen=True)
class Environment:
    """What a rule's `applies` is tested against."""

    ios: int
    precision: str
    coremltools: str
    executorch: str
    # None keeps the rules of every device in force.
    device: Device | None = OLDEST


def parse_target(written: object) -> int:
    text = _IOS.sub("", str(written)).strip().removesuffix(".0")
    if text not in map(str, TARGETS):
        choices = ", ".join(f"iOS{target}" for target in TARGETS)
        raise ValueError(f"{str(written)!r} is not a Core ML deployment target; the targets are {choices}")
    return int(text)


def normalize_range(written: object) -> str:
    """A bare version means that version alone."""
    text = _IOS.sub("", str(written)).strip()
    text = f"=={text}" if text[:1].isdigit() else text
    try:
        SpecifierSet(text or "empty")
    except InvalidSpecifier:
        raise ValueError(f"{str(written)!r} is not a version range such as '>=17' or '>=1.5,<1.7'") from None
    return text


def normalize_ios_range(written: object) -> str:
    text = normalize_range(written)
    if text.startswith("==") and not any(in_range(str(target), text) for target in TARGETS):
        raise ValueError(f"no deployment target is iOS {text[2:]}; write a range such as '>={text[2:]}'")
    return text


@functools.cache
def may_have_fault(library: str, version: str, allowed: str | None) -> bool:
    """Whether a library version is in a rule's range.

    A `<=` bound at the then newest release says where the fault was last seen, not that the next release fixed it. So
    that bound is dropped, and only `<` retires such a rule.
    """
    newest = Version(_NEWEST_AT_FORMAT_1[library])
    bounds = [b for b in SpecifierSet(allowed or "") if not (b.operator == "<=" and Version(b.version) >= newest)]
    return in_range(version, ",".join(map(str, bounds)))


@functools.cache
def in_range(version: str, allowed: str | None) -> bool:
    """A nightly build counts as the release that it leads to."""
    return allowed is None or SpecifierSet(allowed).contains(Version(version).base_version)

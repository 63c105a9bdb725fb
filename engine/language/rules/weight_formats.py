"""The formats that a weight can be stored in, and the sizes that options such as `max_size` take. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from engine.errors import EngineError, near_matches

# Core ML has compressed weights from the first target. The second adds int4, blocks, and several palettes for a weight.
COMPRESSION_TARGET, BLOCKWISE_TARGET = 16, 18
# The widths that the indices of a palette can have.
INDEX_BITS = (1, 2, 3, 4, 6, 8)
_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*(?:([KMG])(I)?)?B?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class WeightFormat:
    name: str
    kind: Literal["float", "integer", "palette"]
    bits: int
    # The oldest target that has it.
    ios: int
    # For integers: about how many weights share a scale. None gives each output channel one.
    block: int | None = None

    @property
    def suits_neural_engine(self) -> bool:
        """Scales by block sent most ops to the CPU in a published measurement, and the other formats did not."""
        return self.block is None


FLOAT16 = WeightFormat("float16", "float", 16, 0)
FORMATS = {
    each.name: each
    for each in (
        FLOAT16,
        WeightFormat("int8", "integer", 8, COMPRESSION_TARGET),
        WeightFormat("palette6", "palette", 6, COMPRESSION_TARGET),
        WeightFormat("int4", "integer", 4, BLOCKWISE_TARGET, block=32),
        WeightFormat("palette4", "palette", 4, COMPRESSION_TARGET),
        WeightFormat("int4-by-channel", "integer", 4, BLOCKWISE_TARGET),
        WeightFormat("palette3", "palette", 3, BLOCKWISE_TARGET),
        WeightFormat("palette2", "palette", 2, COMPRESSION_TARGET),
    )
}


def known_format(name: str) -> str:
    if name not in FORMATS:
        hint = near_matches(str(name), FORMATS) or f"; the formats are {', '.join(FORMATS)}"
        raise ValueError(f"there is no weight format {name!r}{hint}")
    return name


def parse_compression(weights: str | None, max_size: int | str | None) -> tuple[WeightFormat | None, int | None]:
    """Returns the format and the bytes that these two options ask for."""
    if weights is not None and max_size is not None:
        raise EngineError("give weights (--weights) or max_size (--max-size), not both; a rule can fix some formats")
    try:
        named = None if weights is None else FORMATS[known_format(weights)]
    except (ValueError, TypeError) as error:
        raise EngineError(f"weights: {error}") from None
    return named, None if max_size is None else parse_size(max_size)


def require_target(formats: Iterable[WeightFormat], max_size: int | None, ios: int) -> None:
    needs = [(f"the weight format {each.name}", each.ios) for each in formats]
    for what, least in needs + [("max_size", COMPRESSION_TARGET)] * bool(max_size):
        if ios < least:
            raise EngineError(f"{what} needs iOS {least}, and the target is iOS {ios}; use the ios{least} pack")


def parse_size(size: int | float | str, option: str = "max_size") -> int:
    """Returns the bytes of a number, or of a text such as 80MB. MB and its like are decimal, and MiB binary."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        unit = (1024 if match[3] else 1000) ** " KMG".index((match[2] or " ").upper())
        size = int(Decimal(match[1]) * unit)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 1 <= size < 2**63:
        flag = f"--{option.replace('_', '-')}"
        raise EngineError(f"{option} ({flag}) is a positive number of bytes, or a size such as 80MB, not {size!r}")
    return int(size)

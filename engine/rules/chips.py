"""What rules/chips.yaml says of Apple's chips."""

from __future__ import annotations

from dataclasses import dataclass

from engine.rules.document import Document
from engine.rules.paths import BUNDLED


@dataclass(frozen=True)
class Accumulator:
    """The register in which the Neural Engine sums products."""

    limit: float
    measured_on: list[str]
    source: str


_DATA = Document.read(BUNDLED / "chips.yaml", "rules/chips.yaml").data
# In the order of their release.
CHIPS: tuple[str, ...] = tuple(_DATA["chips"])
PRODUCTS: dict[str, str] = {product: chip for chip, products in _DATA["chips"].items() for product in products}
ACCUMULATOR = Accumulator(**_DATA["accumulator"])

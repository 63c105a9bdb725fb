"""What rules/chips.yaml says of Apple's chips."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field

from engine.rules.document import Document
from engine.rules.paths import BUNDLED


class Accumulator(BaseModel):
    """The register in which the Neural Engine sums products."""

    model_config = ConfigDict(extra="forbid")
    limit: float = Field(gt=0)
    measured_on: list[str]
    source: str


class ChipsFile(BaseModel):
    model_config = ConfigDict(extra="forbid")
    chips: dict[str, list[str]] = Field(description="In the order of their release, each with its products.")
    accumulator: Accumulator


_FILE = ChipsFile.model_validate(Document.read(BUNDLED / "chips.yaml", "rules/chips.yaml").data)
CHIPS = tuple(_FILE.chips)
PRODUCTS = {product: chip for chip, products in _FILE.chips.items() for product in products}
ACCUMULATOR = _FILE.accumulator

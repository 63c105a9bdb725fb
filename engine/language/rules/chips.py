"""What rules/chips.yaml says of Apple's chips."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field

from engine.language.rules.paths import BUNDLED
from engine.language.rules.yaml_document import Document


class Accumulator(BaseModel):
    """The register in which the Neural Engine sums products."""

    model_config = ConfigDict(extra="forbid")
    limit: float = Field(gt=0, description="A running sum that reaches this becomes infinite, and stays so.")
    fraction_bits: int = Field(gt=0, description="The bias and each product are rounded to 2 to the minus this.")
    smallest_exponent: int = Field(description="A product is dropped if its factors' exponents add to less.")
    measured_on: list[str]
    source: str


class ModelSize(BaseModel):
    """How large one Core ML model may be on the Neural Engine."""

    model_config = ConfigDict(extra="forbid")
    limits: dict[str, int] = Field(description="In bytes, by the first letter of the chip.")
    sources: list[str]


class ChipsFile(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model_size: ModelSize
    chips: dict[str, list[str]] = Field(description="In the order of their release, each with its products.")
    accumulator: Accumulator


_FILE = ChipsFile.model_validate(Document.read(BUNDLED / "chips.yaml", "rules/chips.yaml").data)
CHIPS = tuple(_FILE.chips)
PRODUCTS = {product: chip for chip, products in _FILE.chips.items() for product in products}
ACCUMULATOR = _FILE.accumulator
SIMULATION = (
    f"Its fixed-point sums are a simulation, by rules recorded on an {' and an '.join(ACCUMULATOR.measured_on)}. Its "
    "activation tables are not simulated."
)
MODEL_SIZE = _FILE.model_size


def size_limit(chip: str | None = None) -> int:
    """The most bytes of weights in one Core ML model on this chip. Without a chip, the smallest limit."""
    return MODEL_SIZE.limits[chip[0]] if chip else min(MODEL_SIZE.limits.values())

"""What a checks file holds: calls in order, eager's results, and how far each element may be off."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engine.numerics.comparison import ErrorBound
from engine.numerics.tolerance import Difference, ElementErrors, Tolerance, plain_difference


@dataclass(frozen=True)
class ExpectedOutput:
    value: Any
    # The allowed error of each element, flat, with two entries for a complex one. None if the value must be equal.
    allowed: Tensor | None = None
    min_snr_db: float | None = None

    def compare(self, got: Any, tolerance: Tolerance) -> Difference:
        """An explicit `tolerance` replaces the saved limits of floats."""
        if decided := plain_difference(got, self.value, tolerance.reference):
            return decided
        errors = ElementErrors(got, self.value, tolerance)
        if tolerance.explicit and not errors.discrete:
            return errors.within(errors.asked)
        if self.allowed is None:
            return errors.within(errors.error.new_zeros(errors.error.shape))
        difference = errors.within(self.allowed.view(errors.error.shape))
        if difference.passed and self.min_snr_db is not None and ErrorBound(errors).snr_db < self.min_snr_db:
            problem = f"the signal is less than {self.min_snr_db:g} dB above the noise"
            return dataclasses.replace(difference, passed=False, problem=problem)
        return difference


@dataclass(frozen=True)
class ExpectedCall:
    label: str
    method: str
    inputs: list[Any]
    # In the order in which the file returns them: the inputs that the method writes, and then the model's outputs.
    outputs: list[ExpectedOutput]


@dataclass(frozen=True)
class Checks:
    precision: str
    # The digest of the .pte that they were saved with. They may be replayed on any other.
    pte_sha256: str
    calls: list[ExpectedCall]


def digest(pte: bytes) -> str:
    return hashlib.sha256(pte).hexdigest()

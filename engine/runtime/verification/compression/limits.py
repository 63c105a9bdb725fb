"""What `verify` is told about compression: the float model, and the most that may be lost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.errors import EngineError
from engine.runtime.verification.result import CompressionLoss


@dataclass(frozen=True)
class LossOptions:
    # The float model's methods, if the model to verify is compressed already.
    original: Mapping[str, Any] | None = None
    min_db: float | None = None
    max_kl: float | None = None

    def exceeded(self, loss: CompressionLoss | None) -> list[str]:
        """A model without compressed weights loses nothing."""
        found = []
        if loss and self.min_db is not None and loss.snr_db < self.min_db:
            found.append(f"compression leaves {loss.snr_db:.1f} dB, and at least {self.min_db:g} were asked for")
        if loss and self.max_kl is not None:
            if loss.kl_divergence is None:
                raise EngineError("max_kl (--max-kl) needs a language model, and no output is a token's logits")
            if loss.kl_divergence > self.max_kl:
                found.append(
                    f"the KL divergence is {loss.kl_divergence:.3g}, and at most {self.max_kl:g} was asked for"
                )
        return found

    @property
    def has_limits(self) -> bool:
        return self.min_db is not None or self.max_kl is not None
